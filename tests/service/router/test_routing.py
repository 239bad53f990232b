import asyncio
import gc
import signal
import tracemalloc
from collections import Counter

from starlette.responses import Response

from cluster.sim.traces import read_trace
from tests.support.agreement import read_log
from tests.support.fake import eventually, settled, status

WARM = "a warm prefix of forty bytes in all ....."


async def ask(http, prompt=None, **body):
    reply = await http.post("/v1/completions", json={"prompt": prompt} | body)
    return (
        reply.headers["x-warmpod-pod"],
        int(reply.headers["x-warmpod-predicted-tokens"]),
        reply.headers["x-warmpod-reason"],
    )


async def warm(http, pod, text):
    pod.hold(text)
    number = pod.publisher.wake()
    await eventually(lambda: pod.publisher.number >= number)
    await asyncio.sleep(0.05)
    await settled(http)


def hold_answers(pods):
    release = asyncio.Event()

    async def held(request):
        await release.wait()
        return Response()

    for pod in pods:
        pod.answer = held
    return release


async def test_the_longest_prefix_wins_and_cold_prompts_take_turns(http, pods):
    await warm(http, pods[0], WARM[:12])
    await warm(http, pods[1], WARM[:30])
    assert await ask(http, WARM) == ("b", 28, "prefix")
    assert [await ask(http, f"{n} cold") for n in range(4)] == [("a", 0, "load"), ("b", 0, "load")] * 2


async def test_a_prompt_that_is_sent_but_not_announced_draws_its_followers(http, pods):
    release = hold_answers(pods)
    first = asyncio.create_task(ask(http, WARM))
    await eventually(lambda: pods[0].received or pods[1].received)
    second = asyncio.create_task(ask(http, WARM + "and more"))
    await eventually(lambda: sum(len(pod.received) for pod in pods) == 2)
    release.set()
    assert await second == ((await first)[0], 40, "prefix")
    await settled(http)
    assert (await ask(http, WARM))[1] == 0  # the fake pod announced it without storing it


async def test_two_routers_see_each_others_load_and_spread_a_burst_on_one_warm_prefix(fleet, pods):
    routers = [await fleet.add_router(pods=2, routers=2) for _ in range(2)]
    await warm(routers[0], pods[0], WARM * 20)
    release = hold_answers(pods)
    requests = []
    for number in range(60):
        requests.append(asyncio.create_task(ask(routers[number % 2], WARM * 20 + f"{number}", max_tokens=100)))
        await eventually(lambda: sum(len(pod.received) for pod in pods) == len(requests))

    async def both_see_all():
        views = [await status(router) for router in routers]
        return all(sum(pod["in_flight"] for pod in view["pods"]) == 60 and not view["settled"] for view in views)

    await eventually(both_see_all)
    release.set()
    answers = await asyncio.gather(*requests)
    assert max(Counter(pod for pod, _, _ in answers).values()) <= 42
    assert "busy" in {reason for _, _, reason in answers}


async def test_a_chat_with_videos_is_matched_up_to_the_first_and_keeps_its_pod(http, pods):
    def chat(video, turns):
        content = [{"type": "text", "text": WARM}, {"type": "video_url", "video_url": {"url": f"data:,{video}"}}]
        return [{"role": "user", "content": content}] + [{"role": "user", "content": "go on"}] * turns

    homes = [{await ask(http, messages=chat(video, turns)) for turns in range(4)} for video in range(16)]
    assert {len({pod for pod, _, _ in home}) for home in homes} == {1}
    assert {(pod, reason) for home in homes for pod, _, reason in home} == {("a", "media"), ("b", "media")}
    before_video = f'[{{"role": "user", "content": [{{"type": "text", "text": "{WARM}"}}, {{"type": "text", "text": "'
    await warm(http, pods[0], before_video + 'A"}]}]')
    on_warm_pod = (pods[0].id, len(before_video) // 4 * 4)
    assert {(await ask(http, messages=chat(video, 0)))[:2] for video in range(16)} == {on_warm_pod}


async def test_pods_that_cannot_be_predicted_are_routed_by_load_and_status_says_why(fleet):
    problem = "is routed by load: its cache has an unknown kind of group (New)"
    await fleet.add_pod("unknown-group", layout=None, problems=(problem,))
    stranger = await fleet.add_pod("unknown-hash", probes=(1, 2, 3))
    http = await fleet.add_router(pods=2)
    await warm(http, stranger, WARM)
    assert {await ask(http, WARM) for _ in range(2)} == {("unknown-group", 0, "load"), ("unknown-hash", 0, "load")}
    first, second = (await status(http))["problems"]
    assert first == f"Pod unknown-group {problem}." and "unknown-hash is routed by load" in second


async def test_status_goes_from_starting_to_ready_and_is_degraded_while_redis_is_frozen(fleet, redis_server):
    http = await fleet.add_router(pods=1)
    await eventually(lambda: not fleet.routers[0].fleet.mirror.error)
    assert (await status(http))["state"] == "starting"
    assert (await http.get("/health")).status_code == (await http.get("/v1/models")).status_code == 503
    await warm(http, await fleet.add_pod("a"), WARM)
    redis_server.send_signal(signal.SIGSTOP)
    away = await status(http)
    assert (away["state"], away["settled"]) == ("degraded", False) and "Redis is away" in away["problems"][0]
    assert await ask(http, WARM) == ("a", 40, "prefix")
    redis_server.send_signal(signal.SIGCONT)
    assert (await settled(http))["problems"] == []


async def test_conversations_stay_put_when_a_pod_joins_and_new_ones_reach_it(fleet, http, pods):
    chats = {f"chat {number}: {WARM}": pods[number % 2] for number in range(20)}
    for text, pod in chats.items():
        pod.hold(text)
    await fleet.add_pod("c")
    await eventually(lambda: "c" in fleet.routers[0].fleet.mirror.pods)
    await settled(http)
    assert [(await ask(http, f"{text} more"))[0] for text in chats] == [pod.id for pod in chats.values()]
    assert (await ask(http, "a new one"))[0] == "c"


async def test_the_routers_memory_levels_off_under_unique_prompts(fleet, pods, monkeypatch):
    monkeypatch.setattr("cluster.routing.seen.MAX_MARKS", 2000)
    monkeypatch.setattr("cluster.router.tokenize.hashes.Hashes.__init__.__defaults__", (50,))
    http, sizes = await fleet.add_router(pods=2), []
    tracemalloc.start()
    for part in range(3):
        for number in range(100):
            await ask(http, f"{part} {number} is unlike any other. " * 40)
        await settled(http)
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/cluster/*")])
        sizes.append(sum(trace.size for trace in ours.traces))
    tracemalloc.stop()
    assert sizes[0] > 100_000 and sizes[2] < 1.3 * sizes[0]


async def test_a_recorded_trace_replays_and_a_file_that_cannot_be_written_is_reported(fleet, pods, tmp_path):
    async def answer(request):
        async with request.state.pod.generating(len(WARM)) as output:
            output += [0] * 700
        return Response()

    pods[0].answer = pods[1].answer = answer
    http = await fleet.add_router(pods=2, record=str(tmp_path / "missing" / "trace.jsonl"))
    await settled(http)
    await ask(http, WARM)
    await eventually(lambda: fleet.routers[0].handler.recorder.file.problem)
    assert "cannot record" in (await status(http))["problems"][0]
    (tmp_path / "missing").mkdir()
    await ask(http, WARM, max_tokens=900)
    await eventually(lambda: not fleet.routers[0].handler.recorder.file.problem)
    [[request]] = read_trace(tmp_path / "missing").sessions
    assert (request.tokens, request.answer_tokens, len(request.keys)) == (len(WARM), 700, len(WARM) // 4)
    [line] = read_log(tmp_path / "missing" / "trace.jsonl")
    assert (line["tenant"], line["model"]) == ("(default)", "fake")


async def test_a_recorded_trace_has_the_habit_that_a_chat_showed(fleet, pods, tmp_path):
    async def answer(request):
        async with request.state.pod.generating(100) as output:
            output += [0]
        return Response()

    pods[0].answer = pods[1].answer = answer
    http = await fleet.add_router(pods=2, record=str(tmp_path / "trace.jsonl"))
    await settled(http)
    for minute in (1, 2):
        system = {"role": "system", "content": f"It is 12:0{minute}. You help with billing."}
        await http.post("/v1/chat/completions", json={"messages": [system, {"role": "user", "content": "Hello"}]})
    await settled(http)
    first, second = read_log(tmp_path / "trace.jsonl")
    assert (first.get("habit"), second["habit"]) == (None, "changing_system_prompt")
    assert 0 < second["habit_end"] < second["input_length"]
