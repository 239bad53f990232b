"""In vLLM's engine core: the scheduler hook."""
