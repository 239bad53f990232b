# Launch it with: ray up FILE. After any change, render it again and run that again.
# The keys are in ~/.warmpod/mixed/secrets: WARMPOD_API_KEY, WARMPOD_ADMIN_KEY and WARMPOD_VIEW_KEY
cluster_name: warmpod-mixed
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips:
  - 192.0.2.11
  - 192.0.2.12
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519
file_mounts:
  ~/.warmpod/mixed/secrets/.warmpod-head-only: ~/.warmpod/mixed/head-only
  ~/.warmpod/mixed/kit: ~/.warmpod/mixed/kit
  ~/.warmpod/mixed/secrets: ~/.warmpod/mixed/secrets
rsync_filter:
- .warmpod-head-only
initialization_commands: []
setup_commands:
- bash ~/.warmpod/mixed/kit/setup.sh cpu ''
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
- '~/.warmpod/mixed/bin/python -m cluster.launch.node head DIGEST DIGEST ''{"models": [{"vllm_flags": ["--served-model-name", "chat"], "model": "Qwen/Qwen3.5-9B", "pod_groups": [{"pods": 2, "max_pods": 3, "device": "cuda", "vllm_flags": ["--tensor-parallel-size", "2", "--max-model-len", "131072"], "image": "warmpod:cuda", "revision": "DIGEST", "name": "gpu"}]}, {"vllm_flags": ["--served-model-name", "chat"], "model": "Qwen/Qwen3.5-9B", "pod_groups": [{"pods": 8, "device": "910b", "vllm_flags": ["--max-model-len", "65536"], "image": "warmpod:910b", "revision": "DIGEST", "name": "npu-910b"}]}, {"vllm_flags": ["--served-model-name", "chat"], "model": "Qwen/Qwen3.5-9B", "pod_groups": [{"pods": 2, "device": "310p", "vllm_flags": ["--tensor-parallel-size", "2"], "image": "warmpod:310p", "revision": "DIGEST", "name": "npu-310p"}]}, {"vllm_flags": ["--served-model-name", "small", "--enable-lora", "--lora-modules", "support=/data/adapters/support"], "model": "Qwen/Qwen3-0.6B", "pod_groups": [{"pods": 1, "device": "cuda", "image": "warmpod:cuda", "revision": "DIGEST", "name": "small"}]}], "name": "mixed", "routers": 2, "max_routers": 3, "fleet": {"hosts": ["192.0.2.10", "192.0.2.11", "192.0.2.12"], "volume_claim": "warmpod-data"}, "host": "0.0.0.0", "tier": "redis://:${STORE_PASSWORD}@192.0.2.20:6379", "log_dir": "~/.local/state/warmpod/logs"}'''
worker_start_ray_commands:
- ~/.warmpod/mixed/bin/python -m cluster.launch.node worker DIGEST $RAY_HEAD_IP
