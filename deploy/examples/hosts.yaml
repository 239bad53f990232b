# The shortest fleet: every accelerator on these hosts gets a pod.
model: Qwen/Qwen3.5-9B
fleet:
  hosts: [192.0.2.10, 192.0.2.11]
  ssh_key: ~/.ssh/id_ed25519
