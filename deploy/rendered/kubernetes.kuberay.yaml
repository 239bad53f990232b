# It needs KubeRay 1.5.1 or later, and a Secret named warmpod-chat with: WARMPOD_SECRET, WARMPOD_API_KEY, WARMPOD_ADMIN_KEY, WARMPOD_VIEW_KEY
# Add HF_TOKEN to it for a gated model. Deploy this, and each later change, with: kubectl apply -f FILE
# KubeRay does not pass every change on to a running cluster, so after a later one also run:
#   kubectl -n inference get rayservice warmpod-chat -o jsonpath='spec: {.spec.rayClusterConfig}' |
#     kubectl -n inference patch $(kubectl -n inference get raycluster -l warmpod/cluster=warmpod-chat -o name) --type merge --patch-file /dev/stdin
# Then delete the workers whose image, devices, memory or pod template changed, one at a time.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmpod-chat
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  upgradeStrategy:
    type: None
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
    - name: warmpod-chat
      route_prefix: /
      import_path: actors.app:build
      args:
        models:
        - model: Qwen/Qwen3.5-9B
          pod_groups:
          - pods: 4
            device: cuda
            name: short
        - model: Qwen/Qwen3.5-9B
          pod_groups:
          - pods: 2
            device: cuda
            name: long
        name: chat
        routers: 2
        max_routers: 8
        host: 0.0.0.0
        redis: redis://:${WARMPOD_SECRET}@warmpod-chat-redis:6379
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
    - name: warmpod-chat-short
      route_prefix: null
      import_path: actors.app:build
      args:
        models:
        - model: Qwen/Qwen3.5-9B
          pod_groups:
          - device: cuda
            resources:
              warmpod-short: 1.0
            host_memory: 17179869184
            name: short
        name: chat
        redis: redis://:${WARMPOD_SECRET}@warmpod-chat-redis:6379
        log_dir: ~/.local/state/warmpod/logs
        part: pods
      external_scaler_enabled: true
      deployments:
      - name: pods-short
        max_surge_percent: 1
        num_replicas: 4
    - name: warmpod-chat-long
      route_prefix: null
      import_path: actors.app:build
      args:
        models:
        - model: Qwen/Qwen3.5-9B
          pod_groups:
          - device: cuda
            vllm_flags:
            - --tensor-parallel-size
            - '2'
            - --max-model-len
            - '131072'
            resources:
              warmpod-long: 1.0
            host_memory: 17179869184
            name: long
        name: chat
        redis: redis://:${WARMPOD_SECRET}@warmpod-chat-redis:6379
        log_dir: ~/.local/state/warmpod/logs
        part: pods
      external_scaler_enabled: true
      deployments:
      - name: pods-long
        max_surge_percent: 0
        num_replicas: 2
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
    gcsFaultToleranceOptions:
      redisAddress: redis://warmpod-chat-head-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef:
            name: warmpod-chat
            key: WARMPOD_SECRET
    headGroupSpec:
      labels:
        warmpod/device: cpu
      rayStartParams:
        num-cpus: '0'
        object-store-memory: '104857600'
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-chat
            warmpod/role: head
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
            image: registry.example.com/warmpod:cuda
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
                name: warmpod-chat
          volumes:
          - name: shm
            emptyDir:
              medium: Memory
          - name: secrets
            secret:
              secretName: warmpod-chat
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          - name: state
            persistentVolumeClaim:
              claimName: warmpod-chat-state
          imagePullSecrets:
          - name: registry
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
            warmpod/cluster: warmpod-chat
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
            image: registry.example.com/warmpod:cuda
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
                name: warmpod-chat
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
              secretName: warmpod-chat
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
                warmpod/cluster: warmpod-chat
                warmpod/role: routers
          imagePullSecrets:
          - name: registry
    - groupName: short
      replicas: 4
      minReplicas: 4
      maxReplicas: 5
      labels:
        warmpod/device: cuda
      rayStartParams:
        num-cpus: '4'
        object-store-memory: '104857600'
        resources: '''{"warmpod-short": 64}'''
        num-gpus: '1'
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-chat
            warmpod/role: engines
            warmpod/group: short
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
            image: registry.example.com/warmpod:cuda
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
                rdma/hca: '1'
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
              secretName: warmpod-chat
              items:
              - key: WARMPOD_SECRET
                path: WARMPOD_SECRET
              - key: HF_TOKEN
                path: HF_TOKEN
              optional: true
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
          imagePullSecrets:
          - name: registry
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
    - groupName: long
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      labels:
        warmpod/device: cuda
      rayStartParams:
        num-cpus: '8'
        object-store-memory: '104857600'
        resources: '''{"warmpod-long": 64}'''
        num-gpus: '2'
      template:
        metadata:
          labels:
            warmpod/cluster: warmpod-chat
            warmpod/role: engines
            warmpod/group: long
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
            image: registry.example.com/warmpod:cuda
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
                rdma/hca: '1'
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
              secretName: warmpod-chat
              items:
              - key: WARMPOD_SECRET
                path: WARMPOD_SECRET
              - key: HF_TOKEN
                path: HF_TOKEN
              optional: true
          - name: data
            persistentVolumeClaim:
              claimName: warmpod-data
          terminationGracePeriodSeconds: 330
          automountServiceAccountToken: false
          imagePullSecrets:
          - name: registry
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          nodeSelector:
            nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
---
apiVersion: v1
kind: Service
metadata:
  name: warmpod-chat
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
    warmpod/role: routers
spec:
  selector:
    warmpod/cluster: warmpod-chat
    warmpod/role: routers
  ports:
  - name: http
    port: 8000
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmpod-chat-state
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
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
  name: warmpod-chat-redis
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: warmpod-chat-redis
  template:
    metadata:
      labels:
        app: warmpod-chat-redis
        warmpod/cluster: warmpod-chat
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
        image: registry.example.com/redis:7.4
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
              name: warmpod-chat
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
      imagePullSecrets:
      - name: registry
---
apiVersion: v1
kind: Service
metadata:
  name: warmpod-chat-redis
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  selector:
    app: warmpod-chat-redis
  ports:
  - name: redis
    port: 6379
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmpod-chat-head-redis
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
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
  name: warmpod-chat-head-redis
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: warmpod-chat-head-redis
  template:
    metadata:
      labels:
        app: warmpod-chat-head-redis
        warmpod/cluster: warmpod-chat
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
        image: registry.example.com/redis:7.4
        command:
        - sh
        - -c
        - |
          : "${REDISCLI_AUTH:?WARMPOD_SECRET is empty}"
          password=$(printf %s "$REDISCLI_AUTH" | sed 's/["\\]/\\&/g')
          exec redis-server - <<END
          requirepass "$password"
          save ""
          appendonly yes
          END
        workingDir: /data
        env:
        - name: REDISCLI_AUTH
          valueFrom:
            secretKeyRef:
              name: warmpod-chat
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
        persistentVolumeClaim:
          claimName: warmpod-chat-head-redis
      imagePullSecrets:
      - name: registry
---
apiVersion: v1
kind: Service
metadata:
  name: warmpod-chat-head-redis
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  selector:
    app: warmpod-chat-head-redis
  ports:
  - name: redis
    port: 6379
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-chat-routers
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-chat
      warmpod/role: routers
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-chat-pods-short
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  minAvailable: 3
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-chat
      warmpod/role: engines
      warmpod/group: short
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warmpod-chat-pods-long
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmpod/cluster: warmpod-chat
      warmpod/role: engines
      warmpod/group: long
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpod-chat-within
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  podSelector:
    matchLabels:
      warmpod/cluster: warmpod-chat
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          warmpod/cluster: warmpod-chat
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpod-chat-operator
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  podSelector:
    matchLabels:
      warmpod/cluster: warmpod-chat
      warmpod/role: head
  policyTypes:
  - Ingress
  ingress:
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: kuberay
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
    ports:
    - port: 8265
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpod-chat-clients
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
spec:
  podSelector:
    matchLabels:
      warmpod/cluster: warmpod-chat
      warmpod/role: routers
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - port: 8000
    from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: ingress
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    - ipBlock:
        cidr: 192.0.2.0/24
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: warmpod-chat
  namespace: inference
  labels:
    app.kubernetes.io/name: warmpod
    warmpod/cluster: warmpod-chat
    release: prometheus
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      warmpod/cluster: warmpod-chat
      warmpod/role: routers
  endpoints:
  - port: http
    path: /metrics
    interval: 15s
    honorLabels: true
    relabelings:
    - action: replace
      sourceLabels:
      - __meta_kubernetes_namespace
      targetLabel: __address__
      replacement: warmpod-chat.$1.svc:8000
    - action: labeldrop
      regex: pod|container|node
    authorization:
      credentials:
        name: warmpod-chat
        key: WARMPOD_VIEW_KEY
