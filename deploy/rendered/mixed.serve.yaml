# Deploy it, and each later change, with: serve deploy FILE
# Every node needs warmpod and vLLM, and in Ray's environment: WARMPOD_SECRET, WARMPOD_REDIS_URL, STORE_PASSWORD
# Only the head needs these, best as files in WARMPOD_SECRETS_DIR: WARMPOD_API_KEY, WARMPOD_ADMIN_KEY
http_options:
  host: 0.0.0.0
  port: 8000
applications:
- name: warmpod-mixed
  route_prefix: /
  import_path: actors.app:build
  args:
    models:
    - model: Qwen/Qwen3.5-9B
      pod_groups:
      - pods: 2
        device: cuda
        name: gpu
    - model: Qwen/Qwen3.5-9B
      pod_groups:
      - pods: 8
        device: 910b
        name: npu-910b
    - model: Qwen/Qwen3.5-9B
      pod_groups:
      - pods: 2
        device: 310p
        name: npu-310p
    - model: Qwen/Qwen3-0.6B
      pod_groups:
      - pods: 1
        device: cuda
        name: small
    name: mixed
    routers: 1
    max_routers: 8
    host: 0.0.0.0
    redis: ${WARMPOD_REDIS_URL}
    tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
    log_dir: ~/.local/state/warmpod/logs
    part: routers
    fleet:
      hosts:
      - 192.0.2.10
      - 192.0.2.11
      - 192.0.2.12
- name: warmpod-mixed-gpu
  route_prefix: null
  import_path: actors.app:build
  args:
    models:
    - vllm_flags:
      - --served-model-name
      - chat
      model: Qwen/Qwen3.5-9B
      pod_groups:
      - device: cuda
        vllm_flags:
        - --tensor-parallel-size
        - '2'
        - --max-model-len
        - '131072'
        image: warmpod:cuda
        name: gpu
    name: mixed
    redis: ${WARMPOD_REDIS_URL}
    tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
    log_dir: ~/.local/state/warmpod/logs
    part: pods
  external_scaler_enabled: false
  deployments:
  - name: pods-gpu
    max_surge_percent: 0
    autoscaling_config:
      min_replicas: 2
      max_replicas: 3
      upscale_delay_s: 15
      downscale_delay_s: 300
      look_back_period_s: 15
      policy:
        policy_function: actors.scaling:Policy
        policy_kwargs:
          queue_s: 2
- name: warmpod-mixed-npu-910b
  route_prefix: null
  import_path: actors.app:build
  args:
    models:
    - vllm_flags:
      - --served-model-name
      - chat
      model: Qwen/Qwen3.5-9B
      pod_groups:
      - device: 910b
        vllm_flags:
        - --max-model-len
        - '65536'
        image: warmpod:910b
        name: npu-910b
    name: mixed
    redis: ${WARMPOD_REDIS_URL}
    tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
    log_dir: ~/.local/state/warmpod/logs
    part: pods
  external_scaler_enabled: true
  deployments:
  - name: pods-npu-910b
    max_surge_percent: 0
    num_replicas: 8
- name: warmpod-mixed-npu-310p
  route_prefix: null
  import_path: actors.app:build
  args:
    models:
    - vllm_flags:
      - --served-model-name
      - chat
      model: Qwen/Qwen3.5-9B
      pod_groups:
      - device: 310p
        vllm_flags:
        - --tensor-parallel-size
        - '2'
        image: warmpod:310p
        name: npu-310p
    name: mixed
    redis: ${WARMPOD_REDIS_URL}
    tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
    log_dir: ~/.local/state/warmpod/logs
    part: pods
  external_scaler_enabled: true
  deployments:
  - name: pods-npu-310p
    max_surge_percent: 0
    num_replicas: 2
- name: warmpod-mixed-small
  route_prefix: null
  import_path: actors.app:build
  args:
    models:
    - vllm_flags:
      - --served-model-name
      - small
      - --enable-lora
      - --lora-modules
      - support=/data/adapters/support
      model: Qwen/Qwen3-0.6B
      pod_groups:
      - device: cuda
        image: warmpod:cuda
        name: small
    name: mixed
    redis: ${WARMPOD_REDIS_URL}
    tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
    log_dir: ~/.local/state/warmpod/logs
    part: pods
  external_scaler_enabled: true
  deployments:
  - name: pods-small
    max_surge_percent: 0
    num_replicas: 1
