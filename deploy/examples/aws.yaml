model: Qwen/Qwen3.5-9B
instance_type: g6e.2xlarge
pods: 2
max_pods: 8
fleet:
  aws: {region: us-west-2, allow_cidr: 192.0.2.0/24}
