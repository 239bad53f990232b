"""Whether a request whose pod failed may go to another. It may be what made the pod fail."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Literal

from cachetools import TTLCache

from cluster.protocol.pod_info import PodInfo
from cluster.protocol.ranks import rank_ids, whole_id
from cluster.router.refusal import Refusal
from cluster.routing.request import RoutedRequest

# `unreached`: the pod never got the request. `blamed`: its engine raised an error before the first token.
Outcome = Literal["answered", "unreached", "failed", "blamed"]
CountHealthy = Callable[[str | None, Container[str]], int]  # a model's pods, but for those given

ATTEMPTS = 3  # pods that take a request and fail
# Each request earns a part of a retry, so that a sick fleet does not get a multiple of its load.
RETRY_PER_REQUEST = 0.2
MAX_RETRIES = 1000
HEAVY_WEIGHT = 8
HEAVY_BYTES = 4 << 20
SPARED_PODS = 2  # a suspect gets a pod only if this many would be left without it
MAX_SUSPECTS = 1000
SUSPECTED_S = 600


@dataclass
class Failures:
    """Those of one request."""

    pods: set[str] = field(default_factory=set)  # with all their ranks
    pods_tried: int = 0
    pods_reached: int = 0
    identity: int | None = None  # a heavy request's is taken at the start, since a stream's body is soon freed


@dataclass
class _Suspicion:
    pod: str
    cause: str
    healthy_pods: int  # before that one failed


class Retries:
    def __init__(self, count_healthy: CountHealthy) -> None:
        self._count_healthy = count_healthy
        self._budget: float = MAX_RETRIES
        # By the request's bytes, since clients send a failed request again.
        self._suspects: TTLCache[int, _Suspicion] = TTLCache(MAX_SUSPECTS, SUSPECTED_S)

    def begin(self, request: RoutedRequest) -> Failures:
        """Raises if the same request has just harmed a pod, and the fleet has not recovered."""
        self._budget = min(self._budget + RETRY_PER_REQUEST, MAX_RETRIES)
        failures = Failures(identity=_identity(request) if _heaviness(request) else None)
        if self._suspects:
            self._spare_last_pods(request, failures)
        return failures

    def note_failure(self, request: RoutedRequest, failures: Failures, pod: PodInfo, outcome: Outcome) -> None:
        failures.pods.update(rank_ids(pod))
        failures.pods_tried += 1
        if outcome == "unreached":
            return
        failures.pods_reached += 1
        cause = "whose prompt its engine had just been given" if outcome == "blamed" else _heaviness(request)
        if cause:
            healthy_pods = self._count_healthy(request.model, failures.pods) + 1
            self._suspects[failures.identity or _identity(request)] = _Suspicion(whole_id(pod), cause, healthy_pods)

    def allow_another(self, request: RoutedRequest, failures: Failures, can_move: bool) -> None:
        """Raises unless the request may go to one more pod."""
        if not can_move or failures.pods_reached >= ATTEMPTS or self._budget < 1:
            raise Refusal(502, f"{failures.pods_tried} pod(s) failed before they answered.")
        self._budget -= 1
        self._spare_last_pods(request, failures)

    def _spare_last_pods(self, request: RoutedRequest, failures: Failures) -> None:
        healthy_pods = self._count_healthy(request.model, failures.pods)
        if healthy_pods > SPARED_PODS:
            return
        if failures.pods_reached > 1 and healthy_pods:
            raise _refusal(f"{failures.pods_reached} pods failed while they had this request")
        suspicion = self._suspects.get(_identity(request))
        if suspicion and (failures.pods_reached or healthy_pods < suspicion.healthy_pods):
            raise _refusal(f"Pod {suspicion.pod} failed while it had this request, {suspicion.cause}")


def _heaviness(request: RoutedRequest) -> str | None:
    if request.weight >= HEAVY_WEIGHT:
        return f"which weighs as much as {request.weight} plain ones"
    if request.body_bytes >= HEAVY_BYTES:
        return f"whose body has {request.body_bytes >> 20} MiB"
    return None


def _identity(request: RoutedRequest) -> int:
    return hash((request.tenant, request.path, request.raw))


def _refusal(evidence: str) -> Refusal:
    message = f"{evidence}. The request may be the cause, so it is not given to the last healthy pods."
    return Refusal(503, message, retry=False)
