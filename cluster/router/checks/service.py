"""What a request says of itself: its class, its priority for vLLM, and its end user."""

from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers

from cluster.config.classes import CLASS_HEADER, LEVELS, RequestClass
from cluster.index.control_state import TenantPolicy
from cluster.router.refusal import Refusal

# `standard_only` is Anthropic's. Any other tier, such as `auto`, leaves the choice to us.
SERVICE_TIERS: dict[str, RequestClass] = {
    "priority": "interactive",
    "default": "standard",
    "standard_only": "standard",
    "flex": "batch",
}
PRIORITY_HEADER = "x-vllm-priority"  # it wins over the body's (entrypoints/generate/base/serving.py)
MAX_USER_CHARS = 200


def class_of(headers: Headers, body: dict[str, Any], policy: TenantPolicy | None) -> RequestClass:
    """A request that asks for more than its tenant's class gets its tenant's."""
    tier = body.get("service_tier")
    asked = SERVICE_TIERS.get(tier) if isinstance(tier, str) else None
    if named := headers.get(CLASS_HEADER, "").strip().lower():
        if named not in LEVELS:
            raise Refusal(400, f"{CLASS_HEADER} must be one of {', '.join(LEVELS)}.")
        asked = named
    if policy is None:
        return asked or "standard"
    return max(asked or policy.request_class, policy.request_class, key=LEVELS.__getitem__)


def priority_of(headers: Headers, body: dict[str, Any]) -> int:
    """The engine refuses one that is no number."""
    for given in (headers.get(PRIORITY_HEADER), body.get("priority")):
        with suppress(TypeError, ValueError, OverflowError):
            return int(given)  # type: ignore[arg-type]
    return 0


def user_of(body: dict[str, Any]) -> str | None:
    metadata = body.get("metadata")
    user = body.get("user") or (metadata.get("user_id") if isinstance(metadata, dict) else None)  # Anthropic's
    if not isinstance(user, str):
        return None
    return user[:MAX_USER_CHARS].encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
