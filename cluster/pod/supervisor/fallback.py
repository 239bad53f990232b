"""Decides what a pod starts without: at first, and again after a start that failed."""

from msgspec.structs import replace

from cluster.compat.features import FEATURES, blame_crash, describe_loss, refuse_if_required, with_dependents
from cluster.compat.presence import find_broken
from cluster.compat.verdict import Verdict
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.refusals import refuses_connector, refuses_match_unit


def choose_features(
    spec: PodSpec,
    needs_cpu_fixes: bool,
    needs_cpu_experts: bool = False,
    takes_media: bool = True,
    has_adapters: bool = True,
    needs_cpu_pipeline: bool = True,
) -> tuple[set[str], list[str]]:
    """The features that are off, and a problem for each that the pod should have had. Raises if it cannot serve."""
    wanted = dict.fromkeys(FEATURES, True)
    wanted["dry_run"] = False
    wanted["cpu_fixes"] = needs_cpu_fixes
    wanted["cpu_experts"] = needs_cpu_experts
    wanted["cpu_pipeline"] = needs_cpu_pipeline
    wanted["ranks"] = spec.info.ranks > 1
    wanted["media_isolation"] = wanted["images"] = takes_media
    wanted["adapters"] = has_adapters
    wanted["pool"] = spec.pool is not None
    wanted["nodes"] = len(spec.info.nodes) > 1
    wanted["stored_responses"] = spec.stored_responses > 0
    unwanted = {name for name in FEATURES if not wanted[name]}
    reasons = with_dependents(spec.off | find_broken(name for name in FEATURES if wanted[name]))
    refuse_if_required(reasons)
    problems = [describe_loss(name, reason) for name, reason in reasons.items() if wanted[name]]
    return unwanted | reasons.keys(), problems


def plainer_spec(spec: PodSpec, cause: str, traceback: list[str], verdict: Verdict) -> PodSpec | None:
    """What to try after a start that ended with `cause`. Each answer has less than the last, so the tries end."""
    # Whether a model allows our match unit, or a connector, shows only once the engine is being built.
    if spec.fine_unit and refuses_match_unit(cause):
        return replace(spec, fine_unit=False)
    if spec.pool and refuses_connector(cause):
        note = f"Pods run without the pooled cache, which vLLM refused: {cause}"
        return replace(spec, pool=None, info=replace(spec.info, notes=(*spec.info.notes, note)))
    failed = dict(verdict.failed)
    if verdict.under_test:
        if not traceback or "OutOfMemoryError" in cause:  # no fault of any feature
            return None
        failed[blame_crash(traceback, verdict.under_test)] = f"its self-test crashed the engine with {cause}"
    if failed.keys() <= spec.off.keys() or any(FEATURES[name].required for name in failed):
        return None
    return replace(spec, off=failed | spec.off)
