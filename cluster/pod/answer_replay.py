"""Goes on with an answer that another pod began."""

from typing import Any

import numpy
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists


def replay_answer(engine: Any, request: Any, answered: list[int]) -> None:
    """To the engine's core the tokens so far are more prompt. To its front end they are the first output."""
    params = request.sampling_params = request.sampling_params.clone()
    params.max_tokens = max(params.max_tokens - len(answered), 1)
    params.min_tokens = max(params.min_tokens - len(answered), 0)
    request.prompt_token_ids = [*request.prompt_token_ids, *answered]
    output = EngineCoreOutput(request_id=request.request_id, new_token_ids=list(answered))
    logprobs = None
    if params.num_logprobs is not None:  # each token needs a whole row, which the router drops
        row_width = max(params.num_logprobs, 0) + 1
        ids = numpy.array([[token] * row_width for token in answered])
        logprobs = LogprobsLists(ids, numpy.zeros(ids.shape), numpy.ones(len(answered), int), [0])
    if hasattr(output, "new_logprobs"):  # up to vLLM 0.35
        output.new_logprobs = logprobs
        engine.output_processor.process_outputs([output])
    else:
        engine.output_processor.process_outputs([output], packed_logprobs=logprobs)
