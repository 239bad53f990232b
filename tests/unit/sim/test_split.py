"""The simulator's roles, its time between tokens, and the advice of --size."""

import json
from dataclasses import replace
from math import inf
from random import Random

import pytest
from typer import Typer
from typer.testing import CliRunner

from cluster.cli.simulate import simulate
from cluster.errors import WarmpodError
from cluster.sim.policies import NAMED, SimulatedRouter
from cluster.sim.replay import play, replay
from cluster.sim.results import Goals
from cluster.sim.setup import Setup
from cluster.sim.sizing import FleetSearch, advise
from cluster.sim.study import Study
from cluster.sim.traces import Request, read_trace
from tests.unit.sim.test_pool import PAGE_S
from tests.unit.sim.test_simulate import line, write

OURS = NAMED["warmpod"]
ONE = Setup(pods=1, doubling_tokens=10**15, device_gbit_per_s=1e15)  # a long context slows nothing here
PAIR = replace(ONE, pods=2, prefill_pods=1)
STEP_S = 0.01025  # with one request


def request(at_s, conversation, blocks, answer_tokens=1):
    return Request(at_s, 512 * blocks + 100, answer_tokens, [1000 * conversation + block for block in range(blocks)])


def cold_prompts(folder, blocks, answer_tokens, every_ms, count=40):
    ids = (list(range(1000 * number, 1000 * number + blocks)) for number in range(count))
    return write(folder, [line(every_ms * at, each, answer_tokens=answer_tokens) for at, each in enumerate(ids)])


def command(*arguments):
    app = Typer()
    app.command()(simulate)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_each_token_after_the_first_has_one_gap():
    _, gaps = play(OURS, [request(0, 0, 4, 1500), request(100, 1, 4, 1)], ONE, 512)
    assert gaps.count == 1499
    assert [gaps.mean_s, gaps.quantile_s(1)] == pytest.approx([STEP_S, STEP_S])


def test_a_long_prompt_stalls_a_stream_for_a_chunk_unless_a_prefill_pod_takes_it():
    requests = [request(0, 0, 1, 200), request(0.2, 1, 50)]
    plain, split = (replay(OURS, requests, setup, 512) for setup in (ONE, PAIR))
    assert plain.tbt_p99_s == pytest.approx(0.0105 + 7168 / 20_000)  # chunks end at the checkpoints along a new text
    assert split.tbt_p99_s == pytest.approx(STEP_S)
    assert [plain.split_requests, split.split_requests] == [0, 1]


def test_the_wait_of_a_preempted_answer_is_a_gap():
    requests = [request(0, conversation, 1, 5000) for conversation in range(2)]
    longest_s = [play(OURS, requests, Setup(pods=1, pages=pages), 512)[1].quantile_s(1) for pages in (20, 99)]
    assert longest_s[0] > 1 and longest_s[1] < 0.1


@pytest.mark.parametrize("mamba_groups", [3, 0])
def test_a_split_prompt_is_no_hit_and_its_next_turn_goes_straight_to_the_decode_pod(mamba_groups):
    requests = [request(0, 0, 20), request(10, 0, 21), request(20, 0, 40)]
    setup = replace(PAIR, mamba_groups=mamba_groups)
    cold, short, long = (turn.first_leg for turn in play(OURS, requests, setup, 512)[0])
    assert [cold.hit_tokens, cold.decode_leg.hit_tokens] == [0, 20 * 512]
    assert [short.hit_tokens, short.decode_leg] == [20 * 512, None]
    assert [long.hit_tokens, long.decode_leg.hit_tokens] == [21 * 512, 40 * 512]
    result = replay(OURS, requests, setup, 512)
    assert [result.hit_tokens, result.restored_tokens] == [41 * 512, 512]
    assert replay(OURS, requests, replace(setup, split_tokens=10**6), 512).split_requests == 0


def test_pages_move_while_later_chunks_are_computed():
    setup = replace(PAIR, prefill_step_tokens=1024)
    [turn], _ = play(OURS, [request(0, 0, 200)], setup, 512)
    run = turn.first_leg
    after_prefill_s = run.decode_leg.first_token_s - run.first_token_s
    bus_s, tail_s = 203 * PAGE_S / 8, STEP_S + 100 / 20_000
    assert bus_s + tail_s <= after_prefill_s + 1e-9 < bus_s + tail_s + 3 * PAGE_S
    assert replay(OURS, [request(0, 0, 200)], setup, 512).ttft_mean_s == run.decode_leg.first_token_s


def test_a_slow_link_carries_each_page_once_from_the_end_of_the_first_chunk():
    setup = replace(PAIR, prefill_step_tokens=1024, link_gbit_per_s=1)
    first_chunk_s, link_s, tail_s = STEP_S + 1024 / 20_000, 203 * 25 * PAGE_S, STEP_S + 100 / 20_000
    ttft_s = replay(OURS, [request(0, 0, 200)], setup, 512).ttft_mean_s
    assert ttft_s == pytest.approx(first_chunk_s + link_s + tail_s)


def test_prompts_still_in_prefill_count_as_their_decode_pods_load():
    """Pod 1 runs nothing, but gets no short request until it has answered the long one."""
    setup = Setup(pods=3, prefill_pods=1)
    router, pods = SimulatedRouter(OURS, setup, 512), []
    for each in (request(0, 0, 200), request(1, 1, 1), request(2, 2, 1), request(50, 3, 1)):
        router.run_until(each.at_s)
        run = router.send(each).first_leg
        pods += [pod for pod, engine in router.fleet.engines.items() if run in engine.order.prefills]
    assert pods == ["0", "2", "2", "1"]


@pytest.mark.parametrize("changes", [{}, {"host_ratio": 0.1}, {"mamba_groups": 0}, {"slots": 2}, {"pods": 40}])
def test_every_request_ends_in_a_crowded_fleet_with_roles(changes):
    rng = Random(0)
    requests = [request(turn / 20, rng.randrange(9), rng.randrange(25), rng.choice([1, 2000])) for turn in range(80)]
    result = replay(OURS, requests, replace(Setup(pods=4, prefill_pods=2, pages=45), **changes), 512)
    assert result.ttft_p99_s < inf and result.split_requests > 5


def test_only_policies_that_restore_from_peers_get_roles(tmp_path):
    arguments = cold_prompts(tmp_path, 20, 200, 500, 8), "--pods", 2, "--policy", "warmpod", "--policy", "session"
    plain, split = (json.loads(command(*arguments, "--json", "--prefill-pods", count).stdout) for count in (0, 1))
    assert split[0]["split_requests"] == 8 and split[1] == plain[1]
    ours = command(*arguments, "--prefill-pods", 1).stdout.splitlines()[2]
    assert ours.split()[-3:] == [f"{split[0]['tbt_p99_s']:.3f}", "s", "100.0%"]


def test_size_advises_roles_when_even_a_chunk_of_one_page_outlasts_the_goal(tmp_path):
    arguments = cold_prompts(tmp_path, 30, 300, 1000), "--size", "--tbt-goal-s", 0.03
    assert command(*arguments).stdout.splitlines()[-1].startswith("Use roles: run 1 prefill pod with")
    plain, split = json.loads(command(*arguments, "--json").stdout)
    assert [plain["advised"], split["advised"]] == [False, True]
    assert plain["pods"] > split["pods"] == 2 and split["tbt_p99_s"] < 0.03


def test_size_advises_against_roles_when_shorter_chunks_meet_the_goal(tmp_path):
    trace = cold_prompts(tmp_path, 20, 300, 1000)
    assert not Study(read_trace(trace), Setup(pods=1), Goals(tbt_s=0.1)).carries(OURS, 1)
    assert command(trace, "--size", "--tbt-goal-s", 0.1).stdout.splitlines()[-1] == (
        "Use no roles: run 1 pod with --max-num-batched-tokens 1280, since a fleet with roles needs 2."
    )


def test_the_search_finds_the_fleet_that_trying_every_split_finds(tmp_path):
    study = Study(read_trace(cold_prompts(tmp_path, 30, 200, 200, 60)), Setup(slots=8), Goals(tbt_s=0.05))
    found = FleetSearch(study, 5).smallest(roles=True).setup
    assert Study(study.trace, found, study.goals).carries(OURS, 5)
    assert min(found.prefill_pods, found.pods - found.prefill_pods) > 1
    for prefill_pods in range(1, found.pods - 1):
        smaller = replace(found, pods=found.pods - 1, prefill_pods=prefill_pods)
        assert not Study(study.trace, smaller, study.goals).carries(OURS, 5)


def test_a_tie_goes_to_no_roles_and_an_unmet_goal_is_said(tmp_path):
    fleet = FleetSearch(Study(read_trace(cold_prompts(tmp_path, 4, 9, 1000, 2)), Setup(), Goals(tbt_s=1)), 1).smallest(
        roles=True
    )
    plain = replace(fleet, setup=replace(fleet.setup, prefill_pods=0))
    assert advise(plain, fleet).startswith("Use no roles")
    assert advise(None, fleet).endswith("a fleet without roles cannot meet the goals.")


def test_size_advises_neither_fleet_if_a_lone_prompt_takes_too_long(tmp_path):
    arguments = cold_prompts(tmp_path, 4, 9, 1000, 2), "--size", "--tbt-goal-s", 0.1, "--pages", 20
    run = command(*arguments, "--prefill-tokens-per-s", 100, "--json")
    assert [(row["pods"], row["advised"]) for row in json.loads(run.stdout)] == [(None, False)] * 2
    assert "No fleet meets both goals" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prefill-pods", 8], "leave a decode pod"),
        (["--prefill-pods", 1, "--host-ratio", 0], "--host-ratio above 0"),
        (["--prefill-pods", 1, "--prefill-step-tokens", 100], "must hold a page"),
        (["--prefill-pods", 1, "--size"], "finds the number of prefill pods"),
        (["--tbt-goal-s", 0.1], "needs --size or --capacity"),
        (["--size", "--tbt-goal-s", 0.1, "--host-ratio", 0], "--host-ratio above 0"),
        (["--size", "--tbt-goal-s", 0], "must be above 0.01025"),
        (["--size", "--tbt-goal-s", "nan"], "finite"),
    ],
)
def test_roles_and_goals_that_cannot_work_are_refused(tmp_path, arguments, message):
    with pytest.raises(WarmpodError, match=message):
        command(cold_prompts(tmp_path, 4, 9, 1000, 2), *arguments)
