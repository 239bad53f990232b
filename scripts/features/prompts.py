"""A router's CPU time for one request, on a whole cluster whose fake pods hold each session's earlier turns."""

import asyncio
import json
import random
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from statistics import median

from cluster.cli.tiny_model import write_tiny_model
from cluster.prefix.holdings import DEVICE
from cluster.protocol.pod_info import LoadedAdapter
from cluster.router.tokenize.renderer import Renderer
from scripts.features.cost import CHAT_ROUTES, ask
from scripts.features.rows import Row
from scripts.features.sessions import Session, text
from scripts.speed.common import TOKENIZER

BASELINE = "A router's CPU time for a request, against that of vLLM's own front for the same body"
SIZES = (10_000, 100_000)  # tokens
CONTEXT_TOKENS = 1 << 17
SESSIONS = 3
FIRST, NEXT, EDITED = "first turn", "next turn", "edited turn"
TURNS = (FIRST, NEXT, EDITED, *[NEXT] * 6)  # of each session
DOCUMENT_TOKENS = 100
PUBLISHING_S = 0.03  # for the router to learn of a pod's new keys
ADAPTERS = {"adapter": LoadedAdapter("/adapter", "digest")}


@dataclass
class Case:
    feature: str
    paths: tuple[str, ...]
    session: dict = field(default_factory=dict)  # its options
    shown: tuple[str, ...] = (FIRST, NEXT, EDITED)
    model: str = "fake"


COUNTING_ROUTES = {"/v1/messages/count_tokens": "/v1/messages", "/v1/responses/input_tokens": "/v1/responses"}
TEXT_CASES = [
    Case("Chat", (*CHAT_ROUTES, "/v1/completions")),
    Case("Token ids", ("/v1/completions",), {"token_ids": True}, (FIRST, NEXT)),
    Case("Agent with tools", CHAT_ROUTES, {"tools": True}),
    Case("Agent with an adapter", CHAT_ROUTES[:1], {"tools": True}, (NEXT,), "adapter"),
    Case("Counting an agent's tokens", tuple(COUNTING_ROUTES), {"tools": True}, (NEXT,)),
]
IMAGE_CASES = [Case("Agent with images", CHAT_ROUTES, {"tools": True, "images": True}, (FIRST, NEXT))]


class Pod:
    """A fake pod, and in this process both vLLM's own front and a renderer that knows which keys the pod would hold."""

    def __init__(self, bench, publisher, stock, renderer):
        self._bench = bench
        self._publisher = publisher
        self._stock = stock
        self._renderer = renderer

    async def time(self, path, body):
        """Returns the router's CPU time, the front's, and the predicted hit."""
        cost = await ask(self._bench, self._bench.cluster.url + path, body, self._bench.routers)
        started = time.process_time()
        assert await self._stock.calls(COUNTING_ROUTES.get(path, path), json.dumps(body).encode())
        return cost.cpu_s, time.process_time() - started, int(cost.headers.get("x-warmpod-predicted-tokens", 0))

    async def hold(self, path, body):
        """Returns the prompt's length."""
        info = self._publisher.info
        scheme = info.layout.scheme
        rendering = await self._renderer.render(info.render_settings, path, json.dumps(body).encode(), body, [scheme])
        [prompt] = rendering.prompts
        keys = prompt.keys[scheme]
        for group in info.layout.groups:
            units = group.block_tokens // scheme.unit_tokens
            block_ends = keys[units - 1 :: units]
            held = block_ends[-2:] if group.kind == "mamba" else block_ends
            for engine_group in group.engine_groups:
                self._publisher.holdings[DEVICE].store(engine_group, held)
        await self._publisher.flush()
        await asyncio.sleep(PUBLISHING_S)
        return prompt.tokens


@asynccontextmanager
async def fake_pod(bench, model, flags, **changes):
    from scripts.speed.inside import stock_front  # it imports vLLM

    changes |= {"model": str(model), "context_tokens": CONTEXT_TOKENS}
    async with bench.fake_pod(100, gap_s=0, flags=flags, **changes) as publisher:
        info = publisher.info
        renderer = Renderer(placing=False)
        await renderer.preload()
        await renderer.load(info.render_settings, info.tasks, CONTEXT_TOKENS)
        stock = await stock_front(info.render_settings, info.tasks, CONTEXT_TOKENS)
        for dry_run in (stock, renderer.dry_runs[info.render_settings]):
            dry_run.use_adapters(info.adapters)
        yield Pod(bench, publisher, stock, renderer)


async def play(pod, case, path, tokens, seed):
    times = defaultdict(list)
    hits = []
    for number in range(SESSIONS):
        session = Session(f"{seed} {case.feature} {path} {tokens} {number}", tokens, **case.session)
        held_tokens = 0
        for turn in TURNS:
            if turn == EDITED and EDITED not in case.shown:
                continue
            if turn == EDITED:
                session.edit()
            session.go_on()
            body = session.body(path) | {"model": case.model, "stream": path not in COUNTING_ROUTES}
            ours_s, stock_s, predicted_tokens = await pod.time(path, body)
            times[turn].append((ours_s, stock_s))
            if turn == NEXT:
                hits.append(predicted_tokens >= held_tokens / 2)
            if path not in COUNTING_ROUTES:
                held_tokens = await pod.hold(path, body)
    # Not all do: at a user's new question, the template drops the reasoning of the steps since the last.
    assert sum(hits) > len(hits) / 2, f"Most next turns of {case.feature} at {path} got no hit"
    return [_row(f"{case.feature}, {turn}", path, tokens, times[turn]) for turn in case.shown]


async def play_cases(pod, cases, seed):
    rows = []
    for case in cases:
        for path in case.paths:
            for tokens in SIZES:
                rows += await play(pod, case, path, tokens, seed)
    return rows


async def prompts(bench, folder, seed):
    from vllm.transformers_utils import chat_templates

    # Qwen3's template, with tools and reasoning, as vLLM ships it for a model of that family.
    flags = ["--chat-template", f"{chat_templates.__path__[0]}/template_minicpmv45.jinja", "--enable-lora"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    async with fake_pod(bench, folder / "model", flags, names=("fake", *ADAPTERS), adapters=ADAPTERS) as pod:
        return await play_cases(pod, TEXT_CASES, seed)


async def images(bench, folder, seed):
    write_tiny_model("vision", folder / "vision", TOKENIZER, context_tokens=CONTEXT_TOKENS)
    async with fake_pod(bench, folder / "vision", []) as pod:
        return await play_cases(pod, IMAGE_CASES, seed)


async def pooling(bench, folder, seed):
    rng = random.Random(seed)

    def body_for(path, tokens):
        documents = [text(rng, DOCUMENT_TOKENS) for _ in range(tokens // DOCUMENT_TOKENS)]
        fields = {"input": documents} if path == "/v1/embeddings" else {"query": text(rng, 20), "documents": documents}
        return {"model": "fake"} | fields

    write_tiny_model("attention", folder / "attention", TOKENIZER, context_tokens=CONTEXT_TOKENS)
    rows = []
    flags = ["--runner", "pooling", "--convert", "embed"]
    async with fake_pod(bench, folder / "attention", flags, tasks=("embed",)) as pod:
        for path in ("/v1/embeddings", "/v1/rerank"):
            for tokens in SIZES:
                times = [(await pod.time(path, body_for(path, tokens)))[:2] for _ in range(5)]
                rows.append(_row(f"New documents of {DOCUMENT_TOKENS} tokens", path, tokens, times))
    return rows


def _row(feature, path, tokens, times):
    ours_s, stock_s = map(median, zip(*times, strict=True))
    return Row(feature, path, tokens, "tokens", ours_s, BASELINE, stock_s)
