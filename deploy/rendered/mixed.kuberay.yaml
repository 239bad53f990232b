# It needs KubeRay 1.5.1 or later, and a Secret named warmpod-mixed with: WARMPOD_SECRET, WARMPOD_API_KEY, WARMPOD_ADMIN_KEY, STORE_PASSWORD
# Add HF_TOKEN to it for a gated model. Deploy this, and each later change, with: kubectl apply -f FILE
# KubeRay does not pass every change on to a running cluster, so after a later one also run:
#   kubectl get rayservice warmpod-mixed -o jsonpath='spec: {.spec.rayClusterConfig}' |
#     kubectl patch $(kubectl get raycluster -l warmpod/cluster=warmpod-mixed -o name) --type merge --patch-file /dev/stdin
# Then delete the workers whose image, devices, memory or pod template changed, one at a time.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmpod-mixed
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  upgradeStrategy:
    type: None
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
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
        routers: 2
        max_routers: 8
        host: 0.0.0.0
        redis: redis://:${WARMPOD_SECRET}@warmpod-mixed-redis:6379
        tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
        log_dir: ~/.local/state/warmpod/logs
        state_dir: /var/lib/warmpod
        part: routers
      deployments:
      - name: router
        max_replicas_per_node: 1
        max_surge_percent: 0
        ray_actor_options:
          num_cpus: 0
          resources:
            warmpod.routers: 1
      - name: evictor
        ray_actor_options:
          num_cpus: 0
          resources:
            warmpod.routers: 1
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
            resources:
              warmpod-gpu: 1.0
            host_memory: 17179869184
            name: gpu
        name: mixed
        redis: redis://:${WARMPOD_SECRET}@warmpod-mixed-redis:6379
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
            resources:
              warmpod-npu-910b: 1.0
            host_memory: 17179869184
            name: npu-910b
        name: mixed
        redis: redis://:${WARMPOD_SECRET}@warmpod-mixed-redis:6379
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
            resources:
              warmpod-npu-310p: 1.0
            host_memory: 17179869184
            name: npu-310p
        name: mixed
        redis: redis://:${WARMPOD_SECRET}@warmpod-mixed-redis:6379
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
            resources:
              warmpod-small: 1.0
            host_memory: 17179869184
            name: small
        name: mixed
        redis: redis://:${WARMPOD_SECRET}@warmpod-mixed-redis:6379
        tier: redis://:${STORE_PASSWORD}@192.0.2.20:6379
        log_dir: ~/.local/state/warmpod/logs
        part: pods
      external_scaler_enabled: true
      deployments:
      - name: pods-small
        max_surge_percent: 0
        num_replicas: 1
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
      env:
      - name: RAY_USAGE_STATS_ENABLED
        value: '0'
      - name: RAY_USAGE_STATS_REPORT_URL
        value: ''
      - name: VLLM_NO_USAGE_STATS
        value: '1'
    headGroupSpec:
      labels:
        warmpod/device: cpu
      rayStartParams:
        num-cpus: '0'
        object-store-memory: '104857600'
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-mixed
            warmpod/role: head
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: warmpod:cpu
            ports:
            - name: serve
              containerPort: 8000
            - name: dashboard
              containerPort: 8265
            - name: gcs-server
              containerPort: 6379
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: ''
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_RETRY_ON
              value: |-
                conn-failure
                no option splice-request
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '900'
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '20'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S
              value: '0.25'
            - name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS
              value: '2000'
            - name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL
              value: minor
            - name: HOME
              value: /home/warmpod
            - name: WARMPOD_SECRETS_DIR
              value: /etc/warmpod/secrets
            - name: HF_HOME
              value: /data/huggingface
            - name: WARMPOD_CACHE_DIR
              value: /data/warmpod
            resources:
              requests:
                cpu: '2'
                memory: 8192Mi
              limits:
                cpu: '4'
                memory: 8192Mi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: secrets
              mountPath: /etc/warmpod/secrets
              readOnly: true
            - name: data
              mountPath: /data
            - name: state
              mountPath: /var/lib/warmpod
            envFrom:
            - secretRef:
                name: warmpod-mixed
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-mixed
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          - name: state
            persistentVolumeClaim:
              claimName: warmpod-mixed-state
    workerGroupSpecs:
    - groupName: warmpod-routers
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      labels:
        warmpod/device: cpu
      rayStartParams:
        num-cpus: '0'
        object-store-memory: '104857600'
        resources: '''{"warmpod.routers": 3}'''
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-mixed
            warmpod/role: routers
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: warmpod:cpu
            ports:
            - name: serve
              containerPort: 8000
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: ''
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_RETRY_ON
              value: |-
                conn-failure
                no option splice-request
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '900'
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '20'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S
              value: '0.25'
            - name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS
              value: '2000'
            - name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL
              value: minor
            - name: HOME
              value: /home/warmpod
            - name: WARMPOD_SECRETS_DIR
              value: /etc/warmpod/secrets
            - name: HF_HOME
              value: /data/huggingface
            - name: WARMPOD_CACHE_DIR
              value: /data/warmpod
            - name: RAY_gcs_rpc_server_reconnect_timeout_s
              value: '660'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '320'
            resources:
              requests:
                cpu: '2'
                memory: 4096Mi
              limits:
                cpu: '4'
                memory: 8192Mi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: secrets
              mountPath: /etc/warmpod/secrets
              readOnly: true
            - name: data
              mountPath: /data
            envFrom:
            - secretRef:
                name: warmpod-mixed
            readinessProbe:
              httpGet:
                path: /-/healthz
                port: 8000
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-mixed
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
          topologySpreadConstraints:
          - topologyKey: kubernetes.io/hostname
            maxSkew: 1
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels:
                warmpod/cluster: warmpod-mixed
                warmpod/role: routers
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 3
      labels:
        warmpod/device: cuda
      rayStartParams:
        num-cpus: '8'
        object-store-memory: '104857600'
        resources: '''{"warmpod-gpu": 64}'''
        num-gpus: '2'
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-mixed
            warmpod/role: engines
            warmpod/group: gpu
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: warmpod:cuda
            ports:
            - name: serve
              containerPort: 8000
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: ''
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_RETRY_ON
              value: |-
                conn-failure
                no option splice-request
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '900'
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '20'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S
              value: '0.25'
            - name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS
              value: '2000'
            - name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL
              value: minor
            - name: HOME
              value: /home/warmpod
            - name: WARMPOD_SECRETS_DIR
              value: /etc/warmpod/secrets
            - name: HF_HOME
              value: /data/huggingface
            - name: WARMPOD_CACHE_DIR
              value: /data/warmpod
            - name: RAY_gcs_rpc_server_reconnect_timeout_s
              value: '660'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '320'
            - name: WARMPOD_READY_FILE
              value: /dev/shm/warmpod-ready
            resources:
              requests:
                cpu: '8'
                memory: 32768Mi
              limits:
                cpu: '16'
                memory: 49152Mi
                nvidia.com/gpu: '2'
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: secrets
              mountPath: /etc/warmpod/secrets
              readOnly: true
            - name: data
              mountPath: /data
            readinessProbe:
              exec:
                command:
                - bash
                - -c
                - find "$WARMPOD_READY_FILE" -mmin -1 | grep -q . && wget --no-proxy --tries 1 -T 4 -q -O /dev/null http://localhost:8000/-/healthz
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-mixed
              items:
              - key: WARMPOD_SECRET
                path: WARMPOD_SECRET
              - key: STORE_PASSWORD
                path: STORE_PASSWORD
              - key: HF_TOKEN
                path: HF_TOKEN
              optional: true
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
    - groupName: npu-910b
      replicas: 8
      minReplicas: 8
      maxReplicas: 8
      labels:
        warmpod/device: 910b
      rayStartParams:
        num-cpus: '4'
        object-store-memory: '104857600'
        resources: '''{"warmpod-npu-910b": 64, "NPU": 1}'''
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-mixed
            warmpod/role: engines
            warmpod/group: npu-910b
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: warmpod:910b
            ports:
            - name: serve
              containerPort: 8000
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: ''
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_RETRY_ON
              value: |-
                conn-failure
                no option splice-request
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '900'
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '20'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S
              value: '0.25'
            - name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS
              value: '2000'
            - name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL
              value: minor
            - name: HOME
              value: /home/warmpod
            - name: WARMPOD_SECRETS_DIR
              value: /etc/warmpod/secrets
            - name: HF_HOME
              value: /data/huggingface
            - name: WARMPOD_CACHE_DIR
              value: /data/warmpod
            - name: RAY_gcs_rpc_server_reconnect_timeout_s
              value: '660'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '320'
            - name: WARMPOD_READY_FILE
              value: /dev/shm/warmpod-ready
            resources:
              requests:
                cpu: '4'
                memory: 24576Mi
              limits:
                cpu: '8'
                memory: 32768Mi
                huawei.com/Ascend910: '1'
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: secrets
              mountPath: /etc/warmpod/secrets
              readOnly: true
            - name: data
              mountPath: /data
            - name: driver-0
              mountPath: /usr/local/dcmi
              readOnly: true
            - name: driver-1
              mountPath: /usr/local/bin/npu-smi
              readOnly: true
            - name: driver-2
              mountPath: /usr/local/Ascend/driver/lib64
              readOnly: true
            - name: driver-3
              mountPath: /usr/local/Ascend/driver/version.info
              readOnly: true
            - name: driver-4
              mountPath: /etc/ascend_install.info
              readOnly: true
            readinessProbe:
              exec:
                command:
                - bash
                - -c
                - find "$WARMPOD_READY_FILE" -mmin -1 | grep -q . && wget --no-proxy --tries 1 -T 4 -q -O /dev/null http://localhost:8000/-/healthz
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-mixed
              items:
              - key: WARMPOD_SECRET
                path: WARMPOD_SECRET
              - key: STORE_PASSWORD
                path: STORE_PASSWORD
              - key: HF_TOKEN
                path: HF_TOKEN
              optional: true
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          - name: driver-0
            hostPath:
              path: /usr/local/dcmi
          - name: driver-1
            hostPath:
              path: /usr/local/bin/npu-smi
          - name: driver-2
            hostPath:
              path: /usr/local/Ascend/driver/lib64
          - name: driver-3
            hostPath:
              path: /usr/local/Ascend/driver/version.info
          - name: driver-4
            hostPath:
              path: /etc/ascend_install.info
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
    - groupName: npu-310p
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      labels:
        warmpod/device: 310p
      rayStartParams:
        num-cpus: '8'
        object-store-memory: '104857600'
        resources: '''{"warmpod-npu-310p": 64, "NPU": 2}'''
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-mixed
            warmpod/role: engines
            warmpod/group: npu-310p
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: warmpod:310p
            ports:
            - name: serve
              containerPort: 8000
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: ''
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_RETRY_ON
              value: |-
                conn-failure
                no option splice-request
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '900'
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '20'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S
              value: '0.25'
            - name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS
              value: '2000'
            - name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL
              value: minor
            - name: HOME
              value: /home/warmpod
            - name: WARMPOD_SECRETS_DIR
              value: /etc/warmpod/secrets
            - name: HF_HOME
              value: /data/huggingface
            - name: WARMPOD_CACHE_DIR
              value: /data/warmpod
            - name: RAY_gcs_rpc_server_reconnect_timeout_s
              value: '660'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '320'
            - name: WARMPOD_READY_FILE
              value: /dev/shm/warmpod-ready
            resources:
              requests:
                cpu: '8'
                memory: 32768Mi
              limits:
                cpu: '16'
                memory: 49152Mi
                huawei.com/Ascend310P: '2'
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: secrets
              mountPath: /etc/warmpod/secrets
              readOnly: true
            - name: data
              mountPath: /data
            - name: driver-0
              mountPath: /usr/local/dcmi
              readOnly: true
            - name: driver-1
              mountPath: /usr/local/bin/npu-smi
              readOnly: true
            - name: driver-2
              mountPath: /usr/local/Ascend/driver/lib64
              readOnly: true
            - name: driver-3
              mountPath: /usr/local/Ascend/driver/version.info
              readOnly: true
            - name: driver-4
              mountPath: /etc/ascend_install.info
              readOnly: true
            readinessProbe:
              exec:
                command:
                - bash
                - -c
                - find "$WARMPOD_READY_FILE" -mmin -1 | grep -q . && wget --no-proxy --tries 1 -T 4 -q -O /dev/null http://localhost:8000/-/healthz
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-mixed
              items:
              - key: WARMPOD_SECRET
                path: WARMPOD_SECRET
              - key: STORE_PASSWORD
                path: STORE_PASSWORD
              - key: HF_TOKEN
                path: HF_TOKEN
              optional: true
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          - name: driver-0
            hostPath:
              path: /usr/local/dcmi
          - name: driver-1
            hostPath:
              path: /usr/local/bin/npu-smi
          - name: driver-2
            hostPath:
              path: /usr/local/Ascend/driver/lib64
          - name: driver-3
            hostPath:
              path: /usr/local/Ascend/driver/version.info
          - name: driver-4
            hostPath:
              path: /etc/ascend_install.info
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
    - groupName: small
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      labels:
        warmpod/device: cuda
      rayStartParams:
        num-cpus: '4'
        object-store-memory: '104857600'
        resources: '''{"warmpod-small": 64}'''
        num-gpus: '1'
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-mixed
            warmpod/role: engines
            warmpod/group: small
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
          - name: ray
            image: warmpod:cuda
            ports:
            - name: serve
              containerPort: 8000
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: ''
            - name: VLLM_NO_USAGE_STATS
              value: '1'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_HAPROXY_RETRY_ON
              value: |-
                conn-failure
                no option splice-request
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '900'
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '20'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '2'
            - name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S
              value: '0.25'
            - name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS
              value: '2000'
            - name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL
              value: minor
            - name: HOME
              value: /home/warmpod
            - name: WARMPOD_SECRETS_DIR
              value: /etc/warmpod/secrets
            - name: HF_HOME
              value: /data/huggingface
            - name: WARMPOD_CACHE_DIR
              value: /data/warmpod
            - name: RAY_gcs_rpc_server_reconnect_timeout_s
              value: '660'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '320'
            - name: WARMPOD_READY_FILE
              value: /dev/shm/warmpod-ready
            resources:
              requests:
                cpu: '4'
                memory: 24576Mi
              limits:
                cpu: '8'
                memory: 32768Mi
                nvidia.com/gpu: '1'
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: shm
              mountPath: /dev/shm
            - name: secrets
              mountPath: /etc/warmpod/secrets
              readOnly: true
            - name: data
              mountPath: /data
            readinessProbe:
              exec:
                command:
                - bash
                - -c
                - find "$WARMPOD_READY_FILE" -mmin -1 | grep -q . && wget --no-proxy --tries 1 -T 4 -q -O /dev/null http://localhost:8000/-/healthz
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-mixed
              items:
              - key: WARMPOD_SECRET
                path: WARMPOD_SECRET
              - key: STORE_PASSWORD
                path: STORE_PASSWORD
              - key: HF_TOKEN
                path: HF_TOKEN
              optional: true
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: warmpod-mixed
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
    warmpod/role: routers
spec:
  selector:
    warmpod/cluster: warmpod-mixed
    warmpod/role: routers
  ports:
  - name: http
    port: 8000
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmpod-mixed-state
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 4Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmpod-mixed-redis
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: warmpod-mixed-redis
  template:
    metadata:
      labels:
        app: warmpod-mixed-redis
        warmpod/cluster: warmpod-mixed
        warmpod/role: redis
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: redis
        image: redis:7.4
        command:
        - sh
        - -c
        - |
          : "${REDISCLI_AUTH:?WARMPOD_SECRET is empty}"
          password=$(printf %s "$REDISCLI_AUTH" | sed 's/["\\]/\\&/g')
          exec redis-server - <<END
          requirepass "$password"
          save ""
          appendonly no
          END
        workingDir: /data
        env:
        - name: REDISCLI_AUTH
          valueFrom:
            secretKeyRef:
              name: warmpod-mixed
              key: WARMPOD_SECRET
        ports:
        - name: redis
          containerPort: 6379
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - redis-cli ping | grep -q PONG
          timeoutSeconds: 5
        livenessProbe:
          tcpSocket:
            port: redis
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests:
            cpu: 500m
            memory: 1Gi
          limits:
            cpu: '2'
            memory: 4Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: data
          mountPath: /data
      volumes:
      - name: data
        emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: warmpod-mixed-redis
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  selector:
    app: warmpod-mixed-redis
  ports:
  - name: redis
    port: 6379
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-mixed-routers
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: routers
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-mixed-pods-gpu
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: engines
      warmpod/group: gpu
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-mixed-pods-npu-910b
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  minAvailable: 7
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: engines
      warmpod/group: npu-910b
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-mixed-pods-npu-310p
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: engines
      warmpod/group: npu-310p
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-mixed-pods-small
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  minAvailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: engines
      warmpod/group: small
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpod-mixed-within
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  podSelector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          warmpod/cluster: warmpod-mixed
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpod-mixed-operator
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  podSelector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: head
  policyTypes:
  - Ingress
  ingress:
  - from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
    ports:
    - port: 8265
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpod-mixed-clients
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-mixed
spec:
  podSelector:
    matchLabels:
      warmpod/cluster: warmpod-mixed
      warmpod/role: routers
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - port: 8000
