"""The inference routes."""

from collections.abc import Callable

from cluster.config.vllm_releases import V32, V35, release_of
from cluster.routing.fleet_view import PodLoad, ReadyPods

# A list of what is allowed, since vLLM also has routes that load adapters, pause the engine or run code.
ANSWERING_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
BATCH_ROUTE = "/v1/chat/completions/batch"
POOLING_ROUTES = {
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/generative_scoring"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
}
RENDERED_ROUTES = {*ANSWERING_ROUTES, BATCH_ROUTE, *POOLING_ROUTES}
# vLLM has neither of these.
INPUT_TOKENS_ROUTE = "/v1/responses/input_tokens"
MODEL_PREFIX = "/v1/models/"
OTHER_ROUTES = {
    INPUT_TOKENS_ROUTE,
    *("/v1/models", "/v1/messages/count_tokens", "/tokenize", "/detokenize", "/tokenizer_info"),
    *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/systemone", "/v1/decisions", "/cohere/v2/chat"),
}
FIRST_RELEASES = {"/v1/systemone": V32, "/v1/decisions": V35}  # of the routes that an older tested vLLM lacks


def pods_with_route(path: str, ready: ReadyPods, load: Callable[[str], PodLoad]) -> ReadyPods:
    """If no pod is known to have the route, any may take the request, and its engine answers for itself."""
    if path not in FIRST_RELEASES:
        return ready
    infos = [info for info in ready.infos if (release_of(info.vllm_version) or (0, 0)) >= FIRST_RELEASES[path]]
    return ReadyPods(infos, ready.speeds, load) if infos else ready


def implied_route(body: dict[str, object]) -> str:
    """For a body that comes without one."""
    by_field = {"prompt": "/v1/completions", "input": "/v1/responses", "instructions": "/v1/responses"}
    by_field["system"] = "/v1/messages"
    return next((route for name, route in by_field.items() if name in body), "/v1/chat/completions")


def generates(path: str, body: dict[str, object]) -> bool:
    """A beam search gives the engine its prompt again for each token."""
    return path in ANSWERING_ROUTES and not body.get("use_beam_search")
