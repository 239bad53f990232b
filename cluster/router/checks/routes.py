"""The inference routes."""

# A list of what is allowed, since vLLM also has routes that load adapters, pause the engine or run code.
ANSWERING_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
BATCH_ROUTE = "/v1/chat/completions/batch"
POOLING_ROUTES = {
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/generative_scoring"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
}
RENDERED_ROUTES = {*ANSWERING_ROUTES, BATCH_ROUTE, *POOLING_ROUTES}
OTHER_ROUTES = {
    *("/v1/models", "/v1/messages/count_tokens", "/tokenize", "/detokenize", "/tokenizer_info"),
    *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/systemone", "/cohere/v2/chat"),
}


def generates(path: str, body: dict[str, object]) -> bool:
    """A beam search gives the engine its prompt again for each token."""
    return path in ANSWERING_ROUTES and not body.get("use_beam_search")
