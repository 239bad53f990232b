"""A resumed answer, in vLLM's real output processor. test_other_release.py runs this on the other releases."""

from inspect import signature
from types import SimpleNamespace

import pytest
import transformers
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from cluster.pod.answer_replay import replay_answer

UNSET = dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"])


@pytest.mark.parametrize("logprobs", [None, 0, 3])
async def test_the_tokens_so_far_are_the_first_output_and_the_cores_prompt(tiny_model, logprobs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("attention"))
    prompt, answered = tokenizer.encode("Hello"), tokenizer.encode(" again", add_special_tokens=False)
    params = SamplingParams(max_tokens=20, min_tokens=10, logprobs=logprobs, output_kind=RequestOutputKind.DELTA)
    request = EngineCoreRequest(
        request_id="a", external_req_id="a", prompt_token_ids=prompt, sampling_params=params, arrival_time=0, **UNSET
    )
    stats = "log_stats" if "log_stats" in signature(OutputProcessor).parameters else "collect_stats"
    processor, outputs = OutputProcessor(tokenizer, **{stats: False}), RequestOutputCollector(params.output_kind, "a")
    processor.add_request(request, None, None, 0, outputs)

    replay_answer(SimpleNamespace(output_processor=processor), request, answered)

    [first] = outputs.get_nowait().outputs
    assert (list(first.token_ids), first.text) == (answered, " again")
    if logprobs is not None:
        assert [list(place) for place in first.logprobs] == [[token] for token in answered]
    assert request.prompt_token_ids == prompt + answered
    owed = request.sampling_params
    assert (owed.max_tokens, owed.min_tokens) == (20 - len(answered), 10 - len(answered))
