import pytest

from tests.support.prompts import tokens
from tests.support.real import TAMPERING, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPTS = [tokens(57, 0)[:length] for length in (55, 56, 57)]


def start(tmp_path, tiny_model, task):
    flags = ["--runner", "pooling", "--convert", "embed", "--block-size", "32", "--pooler-config.task", task]
    return real_cluster(tmp_path, tiny_model("attention"), [*flags, *TAMPERING])


def test_pooling_over_all_tokens_gives_a_vector_for_each_token_of_a_warm_prompt(tmp_path, tiny_model):
    with start(tmp_path, tiny_model, "token_embed") as cluster:

        def vectors(prompt, **options):
            answer = cluster.post("/pooling", input=prompt, task="token_embed", **options)
            assert (answer.predicted, answer.reason) == (0, "load")
            return len(answer.body["data"][0]["data"])

        assert [vectors(prompt) for prompt in PROMPTS * 2] == [55, 56, 57] * 2
        assert [vectors(prompt, skip_reading_prefix_cache=False) for prompt in PROMPTS] == [55, 56, 57]
        # The requests above wrote the cache, so an engine that is made to read it leaves the first block out.
        assert [vectors(prompt, headers={"x-tamper": "read-cache"}) for prompt in PROMPTS] == [23, 24, 25]


@pytest.mark.long
def test_embeddings_and_scores_are_predicted_and_can_skip_the_cache(tmp_path, tiny_model):
    with start(tmp_path, tiny_model, "embed") as cluster:
        query, document = "A question. " * 8, "An answer. " * 8
        bodies = {
            "/v1/embeddings": {"input": PROMPTS},
            "/pooling": {"input": tokens(70, 1)},
            "/score": {"text_1": f"1 {query}", "text_2": f"2 {document}"},
            "/rerank": {"query": f"3 {query}", "documents": [f"4 {document}", f"5 {document}"]},
        }
        for path, body in bodies.items():
            for skip in (True, False, True):
                before = cluster.settle()["totals"]["hbm"]["hit_tokens"]
                answer = cluster.post(path, **body, skip_reading_prefix_cache=skip)
                assert answer.predicted == cluster.settle()["totals"]["hbm"]["hit_tokens"] - before
                assert (answer.predicted == 0) == skip
