# One model on GPUs and two kinds of NPU, each with its own block size, context and speed, and a second model with an
# adapter. All are behind one endpoint. The images are built from deploy/images.
name: mixed
tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
models:
  - model: Qwen/Qwen3.5-9B
    vllm_flags: --served-model-name chat
    pod_groups:
      - name: gpu
        device: cuda
        image: warmpod:cuda
        pods: 2
        max_pods: 3
        vllm_flags: --tensor-parallel-size 2 --max-model-len 131072
      - name: npu-910b
        device: 910b
        image: warmpod:910b
        pods: 8
        vllm_flags: --max-model-len 65536
      - name: npu-310p
        device: 310p
        image: warmpod:310p
        pods: 2
        vllm_flags: --tensor-parallel-size 2
  - model: Qwen/Qwen3-0.6B
    name: small
    device: cuda
    image: warmpod:cuda
    pods: 1
    vllm_flags: --served-model-name small --enable-lora --lora-modules support=/data/adapters/support
fleet:
  hosts: [192.0.2.10, 192.0.2.11, 192.0.2.12]
  ssh_key: ~/.ssh/id_ed25519
  volume_claim: warmpod-data
