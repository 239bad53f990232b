"""A pod's figures from `--model` and `--gpu`, as the command tells them."""

from dataclasses import asdict, replace
from math import ceil
from statistics import fmean
from typing import Any

from cluster.config.flags import flag_value
from cluster.errors import WarmpodError, say
from cluster.sim.estimate.architecture import architecture_of
from cluster.sim.estimate.engine import estimate
from cluster.sim.estimate.gpus import gpu_named
from cluster.sim.estimate.model_config import load_model_config
from cluster.sim.estimate.options import options_of, unread_flags
from cluster.sim.replay import longest_tokens, pages_needed
from cluster.sim.request import Trace
from cluster.sim.setup import Setup


class EstimatedPod:
    def __init__(self, model: str, gpu_name: str, flags: list[str]) -> None:
        gpu = gpu_named(gpu_name)
        say(f"Reading the config of {model}")
        config = load_model_config(model, flag_value(flags, "--revision"))
        self._model = architecture_of(config)
        self._options = options_of(flags, config)
        self._estimate = estimate(self._model, gpu, self._options)
        say(f"Estimates for a pod of {self._estimate.gpus} x {gpu_name}, from rated figures. None was measured.")
        self._say_figures()
        if self._options.data_parallel > 1:
            say("  Each data-parallel rank has a cache of its own, and counts as a pod.")
        if unread := unread_flags(flags):
            say(f"  The estimates take no account of {', '.join(unread)}.")

    def gpus_for(self, pods: int) -> int:
        ranks = self._options.data_parallel
        return ceil(pods / ranks) * ranks * self._estimate.gpus

    def setup(self, trace: Trace, given: dict[str, Any]) -> Setup:
        """A figure that the operator has given takes the place of its estimate."""
        requests = trace.requests
        usual_tokens = self._estimate.replay_page_tokens(trace.unit_tokens, fmean(each.tokens for each in requests))
        estimated = asdict(self._estimate.speeds) | self._estimate.in_pages_of(given.get("page_tokens", usual_tokens))
        setup = Setup(**estimated | given)
        if "step_tokens" not in given:
            setup = replace(setup, step_tokens=max(setup.step_tokens, setup.page_tokens + setup.slots))
        longest = longest_tokens(requests)
        if "pages" not in given and pages_needed(longest, setup) > setup.pages:
            raise WarmpodError(
                f"A request of {longest:,} tokens does not fit a pod's cache. After a --, give a larger "
                "--tensor-parallel-size, or --kv-cache-dtype fp8"
            )
        flags = (_flag(name, getattr(setup, name)) for name in estimated)
        say(f"  The replay takes them as {' '.join(flags)}")
        return setup

    def as_json(self) -> dict[str, Any]:
        figures = self._estimate
        cache = figures.cache
        sizes = {"block_tokens": cache.block_tokens, "page_bytes": cache.page_bytes, "pages": figures.pages}
        more = {"checkpoint_pages": cache.checkpoint_pages, "weight_bytes": figures.weight_bytes}
        return {"estimates": {"gpus_per_pod": figures.gpus} | sizes | more | asdict(figures.speeds)}

    def _say_figures(self) -> None:
        figures = self._estimate
        cache = figures.cache
        speeds = figures.speeds
        parameters = f"{self._model.parameters / 1e9:,.3g}B parameters"
        say(f"  Weights: {figures.weight_bytes / 2**30:,.1f} GiB for {parameters}")
        checkpoint = f". A checkpoint takes {cache.checkpoint_pages:,} of them" if cache.checkpoint_pages else ""
        say(f"  Blocks: {cache.block_tokens:,} tokens, in pages of {cache.page_bytes:,} bytes{checkpoint}")
        tokens = figures.pages * cache.page_bytes / cache.token_bytes
        say(f"  Cache: {figures.pages:,} pages, or {tokens:,.0f} tokens")
        say(f"  Prefill: {speeds.prefill_tokens_per_s:,.0f} tokens/s, and half at token {speeds.doubling_tokens:,}")
        say(f"  Steps: {speeds.step_s * 1000:.1f} ms, and {speeds.request_step_s * 1000:.2f} ms for each request")


def _flag(name: str, value: float) -> str:
    text = f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
    return f"--{name.replace('_', '-')} {text}"
