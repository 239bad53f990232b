"""What a pod's server keeps for each data-parallel rank. A pod without data parallelism has one rank."""
