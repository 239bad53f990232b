"""What carrying an answer costs, and a whole turn on a real engine."""

import asyncio
from statistics import median

from scripts.features.cost import CHAT_ROUTES, ask
from scripts.features.rows import Row
from scripts.features.sessions import Session
from scripts.speed.served import beside_rivals

SMG = "The CPU time of the proxy and a router for a short question's answer, against smg's"
ENGINE = "The time to a real engine's answer, against calling that engine directly"
ROUTES = (*CHAT_ROUTES, "/v1/completions")
ANSWER_SIZES = (40, 400)  # tokens
GAP_S = 0.001
PROMPT_SIZES = (1000, 10_000)  # tokens
NEW_TOKENS = 50  # of a turn on the real engine
ROUNDS = 5
REST_S = 0.1  # for a real pod to save the last turn


async def answers(bench, folder, seed):
    rows = []
    async with beside_rivals(bench, ["smg"], GAP_S) as (urls, processes):
        ways = [(urls["warmpod"], bench.ours), (urls["smg"], processes["smg"])]
        for feature, stream in (("Streamed answer", True), ("Whole answer", False)):
            for path in ROUTES:
                for tokens in ANSWER_SIZES:
                    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
                    body = Session(seed, 100).body(path) | {"model": "fake", "stream": stream, limit: tokens}
                    ours_s, smg_s = [await _answer_cpu_s(bench, url + path, body, used, tokens) for url, used in ways]
                    rows.append(Row(feature, path, tokens, "tokens", ours_s, SMG, smg_s))
    return rows


async def _answer_cpu_s(bench, url, body, processes, tokens):
    costs = [await ask(bench, url, body, processes) for _ in range(3 if body["stream"] else ROUNDS)]
    assert all(cost.answer.count(b" word") == tokens for cost in costs), url
    return median(cost.cpu_s for cost in costs)


async def engine(bench, folder, seed):
    rows = []
    for path in ROUTES:
        for tokens in PROMPT_SIZES:
            session = Session(f"{seed} {path} {tokens}", tokens)
            await _turn_s(bench, session, bench.cluster.url, path)
            times = [
                [await _turn_s(bench, session, url, path) for url in (bench.cluster.url, bench.real_info.url)]
                for _ in range(ROUNDS)
            ]
            ours_s, direct_s = map(median, zip(*times, strict=True))
            rows.append(Row("Cached next turn", path, tokens, "tokens", ours_s, ENGINE, direct_s))
    return rows


async def _turn_s(bench, session, url, path):
    session.go_on(NEW_TOKENS)
    headers = bench.pod_headers if url == bench.real_info.url else {}
    cost = await ask(bench, url + path, session.body(path) | {"model": "tiny"}, headers=headers)
    await asyncio.sleep(REST_S)
    return cost.wall_s
