"""Lets vLLM's CPU back end run pipeline stages without compiling."""

from typing import Any

from cluster.config.patching import replace_name


def allow_eager_pipelines() -> None:
    """Only a warm-up makes a later stage's input buffers, and an eager engine skips it (v1/worker/cpu_worker.py)."""
    try:
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner
    except ModuleNotFoundError:  # vLLM 0.35 has another runner
        return

    def receive_into_buffers(runner: Any, *args: Any, **options: Any) -> Any:
        if runner.intermediate_tensors is None:
            make_buffers = runner.model.make_empty_intermediate_tensors
            runner.intermediate_tensors = make_buffers(runner.max_num_tokens, runner.model_config.dtype, runner.device)
        return receive(runner, *args, **options)

    receive = replace_name(CPUModelRunner, "sync_and_gather_intermediate_tensors", receive_into_buffers)
