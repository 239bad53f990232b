"""`warmpod doctor`: whether one node can run a pod, found without a model and without changing the node."""
