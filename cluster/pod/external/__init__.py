"""A pod whose `vllm serve` the operator has started, and which therefore has no supervisor of ours."""
