"""Browsers' cross-origin rules. They are the engines' own, which each pod publishes, so no preflight goes to a pod."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from cluster.protocol.pod_info import PodInfo
from cluster.router.refusal import NO_POD, Refusal

ALLOW_ORIGIN = "access-control-allow-origin"


def answer_preflight(headers: Headers, pods: list[PodInfo]) -> Response:
    """A preflight has no key, and no body to name a model. It gets what the first of these pods would answer."""
    if "access-control-request-method" not in headers or "origin" not in headers:
        raise Refusal(405, "OPTIONS is only for a browser's preflight.")
    if not pods:
        raise Refusal(503, NO_POD)
    cors = pods[0].cors
    rules = CORSMiddleware(
        Response(),
        allow_origins=cors.origins,
        allow_methods=cors.methods,
        allow_headers=cors.headers,
        allow_credentials=cors.credentials,
    )
    return rules.preflight_response(headers)


def origin_headers(origin: str, pods: list[PodInfo]) -> dict[str, str]:
    """For the router's own answers, which an origin may read if every pod allows it."""
    lists = [pod.cors.origins for pod in pods]
    if all("*" in origins for origins in lists):
        return {ALLOW_ORIGIN: "*"}
    if all("*" in origins or origin in origins for origins in lists):
        return {ALLOW_ORIGIN: origin, "vary": "Origin"}
    return {}
