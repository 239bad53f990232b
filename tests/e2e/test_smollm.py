"""A real chat model from Hugging Face, through the official client."""

import openai
import pytest

from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_the_openai_client_streams_a_sensible_answer_and_its_second_turn_hits(tmp_path):
    flags = ["--dtype", "float32", "--block-size", "32", "--max-model-len", "2048"]
    with real_cluster(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", flags, pods=2) as cluster:
        assert "--enable-auto-tool-choice --tool-call-parser" in cluster.command.output
        chat = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none").chat.completions.with_raw_response
        settings = {"model": "tiny", "max_tokens": 24, "temperature": 0}
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        first = chat.create(messages=messages, stream=True, **settings)
        pieces = [chunk.choices[0].delta.content or "" for chunk in first.parse()]
        assert len(pieces) > 3 and "Paris" in "".join(pieces)
        messages += [{"role": "assistant", "content": "".join(pieces)}, {"role": "user", "content": "And of Italy?"}]
        cluster.settle()
        second = chat.create(messages=messages, **settings)
        assert second.headers["x-warmpod-pod"] == first.headers["x-warmpod-pod"]
        cached = second.parse().usage.prompt_tokens_details.cached_tokens
        assert int(second.headers["x-warmpod-predicted-tokens"]) == cached >= 32
        assert "Rome" in second.parse().choices[0].message.content
