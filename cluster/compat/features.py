"""What warmpod adds to vLLM, in the parts that can be turned off one by one."""

from collections.abc import Mapping
from dataclasses import dataclass

from cluster.errors import WarmpodError

OFF_VARIABLE = "WARMPOD_FEATURES_OFF"  # tells vLLM's own processes; names with commas between them


class Unpredictable(Exception):
    """Says why this engine's hits cannot be predicted."""


@dataclass(frozen=True)
class Feature:
    loss: str  # what becomes of a pod without it; it follows "Pod NAME" in status
    required: bool = False  # then the pod refuses to start instead
    needs: str | None = None  # another feature, earlier in the table
    modules: tuple[str, ...] = ()  # a crash inside one of these is this feature's


FEATURES = {
    "serving": Feature("cannot run vLLM's server", required=True),
    "nodes": Feature("cannot run a pod across nodes", required=True),
    "isolation": Feature("cannot keep tenants' caches apart", required=True),
    "media_isolation": Feature("cannot keep tenants' images apart", required=True),
    "adapters": Feature("cannot keep apart the caches of an adapter's versions", required=True),
    "cpu_fixes": Feature("cannot run a model with Mamba layers on a CPU", required=True),
    "cpu_experts": Feature("cannot spread a mixture of experts over ranks on a CPU", required=True),
    "cpu_pipeline": Feature("cannot run pipeline stages on a CPU", required=True),
    "ranks": Feature("cannot reach a pod's data-parallel ranks one by one", required=True),
    "hook": Feature(
        "is routed by load, and reports neither its hits nor its speed",
        modules=("cluster.engine.hook", "cluster.engine.reporter"),
    ),
    "guards": Feature(
        "leaves a hybrid's checkpoints to vLLM, and gets no finer match unit",
        needs="hook",
        modules=("cluster.engine.unwritten", "cluster.engine.chunks"),
    ),
    "load": Feature("does not report its free blocks", needs="hook"),
    "prediction": Feature(
        "is routed by load", needs="hook", modules=("cluster.engine.events", "cluster.engine.inspect")
    ),
    "steering": Feature(
        "places no checkpoints and keeps its queue's order",
        needs="prediction",
        modules=("cluster.engine.steering", "cluster.engine.placer"),
    ),
    "owners": Feature(
        "pins nothing, and leaves a purged tenant's device blocks to be evicted",
        needs="prediction",
        modules=("cluster.engine.keeping",),
    ),
    "pool": Feature("has no pooled cache", needs="prediction", modules=("cluster.engine.connector", "cluster.pool")),
    "flow": Feature("lets one request take all of its slots", modules=("cluster.engine.pace",)),
    "metering": Feature("counts no output tokens in usage", modules=("cluster.pod.metering",)),
    "handed_ids": Feature("tokenizes each prompt again"),
    "images": Feature("does not report what an image held"),  # a router without it matches up to the first
    "resume": Feature("cannot go on with another pod's stream"),
    "stored_responses": Feature("stores no responses"),
    "suspects": Feature("cannot tell which request crashed its engine"),
    "clean_metrics": Feature("counts its self-test in vLLM's own metrics"),
    "dry_run": Feature("cannot render requests"),  # a router's
}


def with_dependents(off: Mapping[str, str]) -> dict[str, str]:
    """Takes features with the reason why each is off, and adds those that need them."""
    reasons = dict(off)
    for name, feature in FEATURES.items():
        if feature.needs and feature.needs in reasons:
            reasons.setdefault(name, reasons[feature.needs])
    return reasons


def describe_loss(name: str, reason: str) -> str:
    return f"{FEATURES[name].loss}: {reason} (`{name}` is off)"


def refuse_if_required(off: Mapping[str, str]) -> None:
    for name, reason in off.items():
        if FEATURES[name].required:
            raise WarmpodError(f"warmpod {FEATURES[name].loss}: {reason}")


def blame_crash(files: list[str], under_test: str) -> str:
    """The feature that crashed an engine. `files` are those of the error's traceback, from the outermost call."""
    suspects = [name for file in reversed(files) for name in FEATURES if _owns(FEATURES[name], file)]
    # The hook is on the stack of all that a scheduler does, so that alone says little.
    for name in suspects:
        if name != "hook":
            return name
    if suspects and FEATURES[under_test].required:
        return "hook"
    return under_test


def _owns(feature: Feature, file: str) -> bool:
    paths = ("/" + module.replace(".", "/") for module in feature.modules)
    return any(file.endswith(f"{path}.py") or f"{path}/" in file for path in paths)
