# Launch it with: ray up FILE. After any change, render it again and run that again.
# The keys are in ~/.warmpod/default/secrets: WARMPOD_API_KEY, WARMPOD_ADMIN_KEY and WARMPOD_VIEW_KEY
cluster_name: warmpod-default
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips:
  - 192.0.2.11
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519
file_mounts:
  ~/.warmpod/default/secrets/.warmpod-head-only: ~/.warmpod/default/head-only
  ~/.warmpod/default/kit: ~/.warmpod/default/kit
  ~/.warmpod/default/secrets: ~/.warmpod/default/secrets
rsync_filter:
- .warmpod-head-only
initialization_commands: []
setup_commands:
- bash ~/.warmpod/default/kit/setup.sh auto ''
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
- '~/.warmpod/default/bin/python -m cluster.launch.node head DIGEST DIGEST ''{"models": [{"model": "Qwen/Qwen3.5-9B", "pod_groups": [{"revision": "DIGEST", "name": "pod"}]}], "routers": 2, "max_routers": 2, "fleet": {"hosts": ["192.0.2.10", "192.0.2.11"]}, "host": "0.0.0.0", "log_dir": "~/.local/state/warmpod/logs"}'''
worker_start_ray_commands:
- ~/.warmpod/default/bin/python -m cluster.launch.node worker DIGEST $RAY_HEAD_IP
