"""What placement must give on real engines with `--tier off`. A module that starts such a cluster inherits them."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from tests.support.checks import decisive_prompts
from tests.support.client import same_output
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens

FLAGS = ["--trust-request-chat-template"]
# As Qwen's do, it shows an answer's thinking only until the user speaks again.
FORGETFUL = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}{{ m.role }}:
{%- if m.role == 'assistant' and loop.index > last.user %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }};
{%- endfor %}assistant:<think>"""


def message(role, seed, length):
    return {"role": role, "content": "".join(chr(97 + token % 26) for token in tokens(length, seed))}


def chat(cluster, *messages, **options):
    answer = cluster.post("/v1/chat/completions", messages=messages, max_tokens=1, **options)
    assert answer.predicted == answer.cached
    return answer


def sizes(cluster):
    cluster.reset()
    pod = cluster.pods()[0]
    return max(pod["block_tokens"], 256), pod["match_tokens"]


class Placed:
    def test_a_shared_system_prompt_hits_from_the_second_chat(self, cluster):
        (block, match), salt = sizes(cluster), secrets.token_hex(4)
        system = message("system", "shared", 3 * block + 200)
        hits = [chat(cluster, system, message("user", seed, 2 * block), cache_salt=salt).cached for seed in range(2)]
        assert hits[0] == 0 and hits[1] > 3 * block + 200 - match

    def test_a_clients_breakpoint_after_a_document_hits_from_the_second_question(self, cluster):
        (block, match), mark = sizes(cluster), {"cache_control": {"type": "ephemeral"}}
        document = {"type": "text", "text": message("user", "document", 3 * block + 200)["content"]} | mark
        questions = [{"type": "text", "text": message("user", seed, 2 * block)["content"]} for seed in range(2)]
        hits = [chat(cluster, {"role": "user", "content": [document, question]}).cached for question in questions]
        assert hits[0] == 0 and hits[1] > 3 * block + 200 - match

    def test_a_branch_seen_on_another_pod_gets_a_checkpoint_and_output_is_unchanged(self, cluster):
        (block, _), (a, b) = sizes(cluster), pod_ids(cluster)
        [(prompt, cold)] = islice(decisive_prompts(cluster, 6 * block, "branch"), 1)
        shared = prompt[: 4 * block + 40]
        hits = [cluster.complete(shared + tokens(2 * block, pod), pod=pod).cached for pod in (a, b)]
        third = cluster.greedy(prompt, pod=b)
        assert hits == [0, 0] and third.predicted == third.cached >= 4 * block and same_output(cold, third)

    def test_a_note_that_the_next_turn_drops_costs_no_more_than_itself(self, cluster):
        (block, match), question = sizes(cluster), message("user", "question", 1000)
        chat(cluster, question, message("user", "note", block + 50))
        later = question, message("assistant", "answer", 99), message("user", "more", 99)
        assert chat(cluster, *later).cached > 1000 - match

    def test_a_prompt_whose_last_words_are_rewritten_keeps_its_hit(self, cluster):
        (block, _), prompt = sizes(cluster), tokens(2000, "rewritten")
        cluster.complete(prompt[: 3 * block + 10])
        assert cluster.complete(prompt[: 3 * block - 10] + tokens(20, "otherwise")).cached >= 2 * block

    def test_a_tool_loop_under_eviction_keeps_the_hit_up_to_where_its_rendering_diverges(self, cluster):
        (_, match), pod = sizes(cluster), pod_ids(cluster)[0]
        messages, options = [message("user", "task", 900)], {"chat_template": FORGETFUL, "pod": pod}
        chat(cluster, *messages, **options)
        for turn in range(20):
            messages.append(message("assistant", turn, 10) | {"reasoning": "Let me see."})
            messages.append(message("tool", -turn, 30) | {"tool_call_id": "call"})
            chat(cluster, *messages, **options)
            cluster.complete(tokens(300, f"evict {turn}"), pod=pod)
        assert chat(cluster, *messages, message("user", "next", 30), **options).cached > 900 - match

    def test_prompts_that_arrive_together_compute_their_cold_prefix_once(self, cluster):
        (block, _), pod = sizes(cluster), pod_ids(cluster)[0]
        system = message("system", "together", 6 * block)

        def ask(seed):
            messages = [system, message("user", seed, block + 20)]
            return cluster.post("/v1/chat/completions", messages=messages, max_tokens=1, settle=False, pod=pod).cached

        with ThreadPoolExecutor(4) as threads:
            assert sorted(hit >= 6 * block for hit in threads.map(ask, range(4))) == [False, True, True, True]
