# Your own vLLM servers as the pods of an external group. docs/moving.md explains it.
# Beside what you run today, it has an image with warmpod, the Secret, the label and the grace period.
#   warmpod join > join.env && kubectl create secret generic warmpod-join --from-env-file join.env
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels:
        app: vllm
        warmpod/external: warmpod-default  # the fleet's network policy lets these in
    spec:
      terminationGracePeriodSeconds: 400  # for running answers to end, and then for the cache's hand-over
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      containers:
        - name: vllm
          image: vllm-with-warmpod:latest
          command: [vllm, serve, Qwen/Qwen3.5-9B, --port, "8000"]
          envFrom:
            - secretRef: {name: warmpod-join}
          env:
            - name: WARMPOD_POD_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
