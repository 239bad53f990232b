"""A workload for each reason and habit: first on a cluster where it misses, then with the dashboard's advice taken."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.routing.reasons import LABELS
from tests.support.browser import dashboard, reasons_and_advice, rows
from tests.support.client import wait_for
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]

STRICT_TEMPLATE = """{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('It must come first.') }}{% endif %}
<|im_start|>{{ message.role }}: {{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant:"""
RULES = "".join(f"Rule {number}: be helpful and brief. " for number in range(50))


def below_unit(cluster, advised):
    return [cluster.complete(tokens(300, "short")) for _ in range(6)]


def no_checkpoint(cluster, advised):
    answers = []
    for seed in range(3):
        system, pod = {"role": "system", "content": f"{seed}: " + "Shared words. " * 56}, pod_ids(cluster)[0]
        for tail in "ab":
            messages = [system, {"role": "user", "content": tail * 450}]
            answers.append(cluster.post("/v1/chat/completions", messages=messages, max_tokens=1, pod=pod))
    return answers


def evicted(cluster, advised):
    return [cluster.complete(tokens(769, f"set {turn % 14}"), pod=pod_ids(cluster)[0]) for turn in range(28)]


def routed_by_load(cluster, advised):
    """Its pod is busy with a long prompt, so the other takes it."""
    answers = []
    for seed in range(3):
        prompt = tokens(769, f"busy {seed}")
        answers.append(cluster.complete(prompt))
        cluster.settle()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(cluster.complete, tokens(6000, seed), pod=answers[-1].pod, settle=False)
            wait_for(lambda: any(pod["in_flight"] for pod in cluster.pods()))
            answers.append(cluster.complete(prompt, settle=False))
        assert answers[-1].pod != answers[-2].pod
    return answers


def skipped(cluster, advised):
    return [cluster.complete(tokens(769, "skipped"), skip_reading_prefix_cache=not advised) for _ in range(4)]


def changing_system_prompt(cluster, advised):
    def messages(now):
        system, user = (RULES, f"{now} Hello") if advised else (now + RULES, "Hello")
        return [{"role": "system", "content": system}, {"role": "user", "content": user}]

    return [cluster.post("/v1/chat/completions", messages=messages(f"{n} o'clock."), max_tokens=1) for n in range(5)]


def merged_reminders(cluster, advised):
    messages, answers = [], []
    for turn in range(5):
        messages += [
            {"role": "user", "content": f"{turn}: {RULES[:700]}"},
            {"role": "system", "content": f"Note {turn}."},
        ]
        answers.append(cluster.post("/v1/messages", system="You are an agent.", messages=messages, max_tokens=1))
        messages.append({"role": "assistant", "content": "Done."})
    return answers


ADVICE = {
    below_unit: "--prefix-match-unit 16",
    no_checkpoint: "placement: true",
    evicted: "tier: host",
    routed_by_load: "tier: host",
    skipped: "drop prompt_logprobs",
    changing_system_prompt: "A system prompt's start keeps changing",
    merged_reminders: "--keep-system-messages",
}


def run(cluster, workload, advised):
    """Returns its hit rate, and the tokens that it added under its own name."""

    def cost():
        totals = cluster.settle()["totals"]
        return (totals["computed"] | totals["habits"])[workload.__name__]

    before, answers = cost(), workload(cluster, advised)
    assert [each.predicted for each in answers] == [each.cached for each in answers]
    cached, usages = sum(each.cached for each in answers), [each.body["usage"] for each in answers]
    fields = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return cached / sum(usage.get(field) or 0 for usage in usages for field in fields), cost() - before


@pytest.fixture(scope="module")
def start(tmp_path_factory, tiny_model):
    def start(*flags, **settings):
        folder = tmp_path_factory.mktemp("advice")
        (folder / "strict.jinja").write_text(STRICT_TEMPLATE)
        usual = ["--block-size", "384", "--num-gpu-blocks-override", "40", "--max-model-len", "8192"]
        flags = [*usual, "--chat-template", str(folder / "strict.jinja"), *flags]
        return real_cluster(folder, tiny_model("gdn"), flags, pods=2, **settings)

    return start


@pytest.fixture(scope="module")
def before(start):
    with start("--prefix-match-unit", "384", placement=False) as cluster:
        return {workload: (*run(cluster, workload, False), *reasons_and_advice(cluster.url)) for workload in ADVICE}


@pytest.fixture(scope="module")
def advised(start, before):
    with start("--prefix-match-unit", "16", "--keep-system-messages", tier="host") as cluster:
        yield cluster
        if path := os.environ.get("SCREENSHOT"):  # the README's comes from here
            changing_system_prompt(cluster, advised=False)
            cluster.settle()
            with dashboard(cluster.url) as page:
                rows(page, "reasons")
                page.screenshot(path=path, full_page=True)


def test_the_dashboard_names_a_failed_restore(start, tmp_path):
    """The pods are no peers, or the second would restore from the first and never read the damaged store."""
    with start("--prefix-match-unit", "16", tier=str(tmp_path), peer_restore=False) as cluster:
        (a, b), prompts = pod_ids(cluster), [tokens(3009, f"restore {seed}") for seed in range(2)]
        cluster.complete(prompts[0], pod=a)
        cluster.settle()
        for piece in tmp_path.glob("*/*/*of1"):
            piece.write_bytes(b"damaged")
        assert cluster.complete(prompts[0], pod=b).cached == 0
        cluster.settle()
        reasons, advice = reasons_and_advice(cluster.url)
        assert reasons["Failed restore"] == 3008 and "Check that the store is up" in advice
        assert [cluster.complete(prompts[1], pod=pod).cached for pod in (a, b)] == [0, 3008]


@pytest.mark.parametrize("workload", ADVICE, ids=lambda workload: workload.__name__)
def test_the_dashboard_names_the_cause_and_its_advice_raises_the_hit_rate(before, advised, workload):
    rate, cost, reasons, advice = before[workload]
    assert cost > 1000 and reasons[LABELS.get(workload.__name__, "Never seen")] >= cost and ADVICE[workload] in advice
    better_rate, lower_cost = run(advised, workload, True)
    print(f"{workload.__name__}: {cost} tokens at a hit rate of {rate:.0%}, then {lower_cost} at {better_rate:.0%}")
    assert better_rate > rate + 0.2 and lower_cost < cost / 2
