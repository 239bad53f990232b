"""Chats with images, on a tiny hybrid with a vision tower and on a real model from Hugging Face."""

import secrets

import pytest
from huggingface_hub import snapshot_download

from cluster.cli.verify import TIE_LOGPROB
from tests.support.pictures import answered, by_url, data_url, picture, picture_server, user
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

KEYS = {"one": "first-tenants-key", "two": "second-tenants-key", "cold": "the-cold-runs-key"}
SETTINGS = {"tenants": KEYS, "admin_key": "the-admins-key", "tier": "host", "host_memory": "256MiB"}
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 5}
CAT, DOG = picture("cat"), picture("dog")
NOTE = "It was taken at dawn from the harbour wall, while the crew counted 24 crates of tea and 17 of rope. " * 3
CHAT = "/v1/chat/completions"


def ask(cluster, messages, tenant="one", **options):
    """Every answer's hit must be the one predicted. Only the admin may name a pod."""
    headers = {} if "pod" in options else {"authorization": f"Bearer {KEYS[tenant]}"}
    answer = cluster.post(CHAT, messages=messages, headers=headers, return_tokens_as_token_ids=True, **GREEDY | options)
    print(f"{answer.reason}: predicted {answer.predicted}, cached {answer.cached} of {prompt_tokens(answer)}")
    assert answer.predicted == answer.cached
    return answer


def prompt_tokens(answer):
    return answer.body["usage"]["prompt_tokens"]


def logprobs_of(answer):
    return answer.body["choices"][0]["logprobs"]["content"]


def same_answer(cold, other):
    """The same tokens with about the same logprobs. They may part only where the cold run's two best are tied."""
    for place, (colds, others) in enumerate(zip(logprobs_of(cold), logprobs_of(other), strict=True)):
        gap = abs(colds["logprob"] - others["logprob"])
        print(f"  token {place}: {colds['token']} and {others['token']}, with logprobs {gap:.4f} apart")
        if gap >= TIE_LOGPROB:
            return False
        if colds["token"] != others["token"]:
            tied = [each["token"] for each in colds["top_logprobs"] if colds["logprob"] - each["logprob"] < TIE_LOGPROB]
            return others["token"] in tied
    return True


def as_cold(cluster, messages, **options):
    """Asks, and holds the answer to a cold run's. That run is another tenant's, so it encodes its own images."""
    answer = ask(cluster, messages, **options)
    cold = ask(cluster, messages, "cold", cache_salt=secrets.token_hex(8))
    assert cold.cached == 0 and same_answer(cold, answer)
    return answer


def length_of(cluster, *parts):
    """As the router counts it, with the template's last few tokens."""
    body = {"model": "tiny", "messages": [user(*parts)]}
    return cluster.http.post("/warmpod/explain", json=body).raise_for_status().json()["prompt_tokens"]


@pytest.fixture
def intro(request):
    return f"This is {request.node.name}. {NOTE}"


class Images:
    def test_the_same_image_in_another_chat(self, cluster, intro):
        questions = ["What is it?", "Name its colours.", "How many squares are there?"]
        first, _, third = (as_cold(cluster, [user(intro, CAT, NOTE, question)]) for question in questions)
        assert prompt_tokens(first) == length_of(cluster, intro, CAT, NOTE, questions[0])
        assert third.cached > length_of(cluster, intro, CAT)

    def test_another_image_under_the_same_text(self, cluster, intro):
        cat = ask(cluster, [user(intro, CAT, "What is it?")])
        before = cluster.settle()["totals"]["computed"]["never_seen"]
        dog = ask(cluster, [user(intro, DOG, "What is it?")])
        text_tokens = length_of(cluster, intro)
        assert dog.cached < text_tokens and not same_answer(cat, dog)
        assert cluster.settle()["totals"]["computed"]["never_seen"] - before > prompt_tokens(dog) - text_tokens - 16
        assert as_cold(cluster, [user(intro, DOG, "What is it?")]).cached > text_tokens

    def test_text_after_an_image(self, cluster, intro):
        first = ask(cluster, chat := [user(intro, CAT, NOTE)])
        second = as_cold(cluster, answered(chat, "Say more."))
        assert second.pod == first.pod and second.cached > length_of(cluster, intro, CAT)

    def test_two_images_swapped(self, cluster, intro):
        ask(cluster, [user(intro, CAT, DOG, NOTE)])
        swapped, again = (as_cold(cluster, [user(intro, DOG, CAT, NOTE)]) for _ in range(2))
        assert swapped.cached < length_of(cluster, intro) and again.cached > length_of(cluster, intro, DOG, CAT)

    def test_an_image_by_url_is_exact_once_a_pod_has_fetched_it_and_may_change(self, cluster, intro):
        with picture_server(CAT) as server:
            chat = [user(intro, by_url(server.url), NOTE)]
            length_of(cluster, by_url(server.url))
            assert server.fetches == 0
            ask(cluster, chat)
            assert ask(cluster, answered(chat, "Say more.")).cached > length_of(cluster, intro, CAT)
            server.file = DOG
            changed = cluster.post(CHAT, messages=chat, headers={"authorization": f"Bearer {KEYS['one']}"}, **GREEDY)
            assert changed.cached < length_of(cluster, intro) < changed.predicted
            assert as_cold(cluster, [user(intro, DOG, NOTE)]).cached > length_of(cluster, intro, DOG)
            assert ask(cluster, chat).cached > length_of(cluster, intro, DOG) and server.fetches == 4

    def test_another_pod_restores_a_chat_with_images(self, cluster, intro):
        one, other = (pod["id"] for pod in cluster.pods() if pod["role"] != "prefill")
        ask(cluster, chat := [user(intro, CAT, NOTE)], pod=one)
        restored = as_cold(cluster, answered(chat, "Say more."), pod=other)
        assert restored.cached > length_of(cluster, intro, CAT)

    def test_tenants_share_nothing_not_even_by_a_uuid(self, cluster, intro):
        def chat(file):
            return [user(intro, by_url(data_url(file), uuid="logo"), NOTE)]

        ask(cluster, chat(CAT))
        only_uuid = {"model": "tiny", "messages": [user(intro, by_url("", uuid="logo"), NOTE)], "max_tokens": 1}
        for _ in cluster.pods():  # idle pods take turns
            refused = cluster.http.post(CHAT, json=only_uuid, headers={"authorization": f"Bearer {KEYS['two']}"})
            assert refused.status_code == 400 and "Cache miss" in refused.text
        assert ask(cluster, only_uuid["messages"]).cached > length_of(cluster, intro, CAT)
        theirs, plain = ask(cluster, chat(DOG), "two"), ask(cluster, [user(intro, DOG, NOTE)], "cold")
        assert theirs.cached == plain.cached == 0 and same_answer(plain, theirs)

    def test_a_broken_image_gets_the_engines_refusal_and_status_has_no_problem(self, cluster):
        reply = cluster.http.post(CHAT, json={"model": "tiny", "messages": [user(CAT[:200])]})
        status = cluster.settle()
        assert reply.status_code in (400, 422) and "image" in reply.text
        assert not status["problems"] and not any(status["totals"]["pool_faults"].values())


class TestTinyHybrid(Images):
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory, tiny_model):
        groups = [{"name": "prefill", "role": "prefill", "pods": 1}, {"name": "decode", "role": "decode", "pods": 2}]
        folder, flags = tmp_path_factory.mktemp("vision"), ["--max-model-len", "8192"]
        settings = SETTINGS | {"pod_groups": groups, "split_tokens": 2000}
        with real_cluster(folder, tiny_model("vision"), flags, **settings) as client:
            yield client

    def test_a_new_image_never_outweighs_a_longer_prefix(self, cluster, intro):
        system = {"role": "system", "content": intro + NOTE}
        warm = ask(cluster, [system, user("Hello.")])
        answers = []
        with picture_server(CAT) as server:
            for number in range(20):
                server.file = picture(number, (128, 96))
                image = server.file if number % 2 else by_url(f"{server.url}/{number}")
                answers.append(ask(cluster, [system, user(image, "What is it?")], max_tokens=1))
        assert {(answer.pod, answer.cached > len(intro + NOTE) - 16) for answer in answers} == {(warm.pod, True)}

    @pytest.mark.parametrize("inline", [True, False])
    def test_a_long_cold_prompt_of_images_is_split(self, cluster, intro, inline):
        file = picture("map", (1024, 768))
        with picture_server(file) as server:
            chat = [user(intro, *[file if inline else by_url(server.url)] * 3, "What are they?")]
            before = cluster.settle()["totals"]["split"]["tail_tokens"]
            first = ask(cluster, chat)
            assert first.prefill_pod and first.cached == 0
            assert cluster.settle()["totals"]["split"]["tail_tokens"] - before <= 16
            second = as_cold(cluster, answered(chat, "Say more."))
        assert not second.prefill_pod and second.cached >= prompt_tokens(first) - 16


class TestSmolVlm(Images):
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        try:
            model = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns="onnx/*")
        except OSError as error:
            pytest.skip(f"SmolVLM cannot be downloaded: {error}")
        one_tile = ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}']  # a CPU takes seconds for each
        flags = ["--dtype", "float32", "--block-size", "32", "--max-model-len", "2048", "--skip-mm-profiling"]
        with real_cluster(tmp_path_factory.mktemp("smolvlm"), model, flags + one_tile, pods=2, **SETTINGS) as client:
            yield client
