# A fleet on a shared Kubernetes cluster, with tainted GPU nodes, RDMA, a private registry and Prometheus.
name: chat
model: Qwen/Qwen3.5-9B
image: registry.example.com/warmpod:cuda
pod_groups:
  - name: short
    pods: 4
  - name: long
    pods: 2
    vllm_flags: --tensor-parallel-size 2 --max-model-len 131072
fleet:
  volume_claim: warmpod-data
  kubernetes:
    namespace: inference
    devices: {cuda: 9}  # the pods need 8, so the group `short` can have a spare pod
    redis_image: registry.example.com/redis:7.4
    head_fault_tolerance: true
    service_monitor: {release: prometheus}
    clients: [ingress, monitoring, 192.0.2.0/24]
    operator_namespace: kuberay
    pod_templates:
      all:
        spec:
          imagePullSecrets: [{name: registry}]
      engines:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray
              resources: {limits: {rdma/hca: 1}}
      groups:
        long:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
