# Launch it with: ray up FILE. After any change, render it again and run that again.
# The keys are in ~/.warmpod/default/secrets: WARMPOD_API_KEY, WARMPOD_ADMIN_KEY and WARMPOD_VIEW_KEY
cluster_name: warmpod-default
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  security_group:
    GroupName: warmpod-default
    IpPermissions:
    - FromPort: 8000
      ToPort: 8000
      IpProtocol: tcp
      IpRanges:
      - CidrIp: 192.0.2.0/24
        Description: warmpod allow_cidr
head_node_type: warmpod.head
available_node_types:
  warmpod.head:
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings:
      - DeviceName: /dev/sda1
        Ebs:
          VolumeSize: 300
          VolumeType: gp3
          DeleteOnTermination: true
    resources: {}
    max_workers: 0
  pod:
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
      - DeviceName: /dev/sda1
        Ebs:
          VolumeSize: 300
          VolumeType: gp3
          DeleteOnTermination: true
    resources:
      warmpod-pod: 64
    max_workers: 9
max_workers: 9
upscaling_speed: 9
auth:
  ssh_user: ubuntu
file_mounts:
  ~/.warmpod/default/secrets/.warmpod-head-only: ~/.warmpod/default/head-only
  ~/.warmpod/default/kit: ~/.warmpod/default/kit
  ~/.warmpod/default/secrets: ~/.warmpod/default/secrets
rsync_filter:
- .warmpod-head-only
initialization_commands:
- cloud-init status --wait || true
- dpkg -s python3-pip python3-dev gcc libibverbs1 libnuma1 >/dev/null 2>&1 || { sudo DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 update; sudo DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 install -y python3-pip python3-dev gcc libibverbs1 libnuma1; }
- if command -v nvidia-smi; then nvidia-smi -L; fi
setup_commands:
- bash ~/.warmpod/default/kit/setup.sh auto ''
head_setup_commands:
- ~/.warmpod/default/bin/install boto3
worker_setup_commands: []
head_start_ray_commands:
- '~/.warmpod/default/bin/python -m cluster.launch.node head DIGEST DIGEST ''{"models": [{"model": "Qwen/Qwen3.5-9B", "pod_groups": [{"pods": 2, "max_pods": 8, "device": "cuda", "resources": {"warmpod-pod": 1.0}, "instance_type": "g6e.2xlarge", "revision": "DIGEST", "spare_pod": true, "name": "pod"}]}], "routers": 2, "max_routers": 3, "fleet": {"aws": {"region": "us-west-2", "allow_cidr": "192.0.2.0/24"}}, "host": "0.0.0.0", "log_dir": "~/.local/state/warmpod/logs"}'''
worker_start_ray_commands:
- ~/.warmpod/default/bin/python -m cluster.launch.node worker DIGEST $RAY_HEAD_IP
