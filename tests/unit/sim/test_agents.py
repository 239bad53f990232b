"""The closed loop, and sessions that outgrow the cache."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from cluster.routing.order import COLD_TURN_S
from cluster.sim.agents import JOINING_S, Agents, start_agents
from cluster.sim.arrivals import arrivals
from cluster.sim.policies import NAMED
from cluster.sim.replay import replay
from cluster.sim.results import summarize
from cluster.sim.setup import Setup
from cluster.sim.traces import read_trace
from tests.unit.sim.test_simulate import conversation, line, simulate, write

UNIT = 512


def turn(t, tokens, answer_tokens=50, **more):
    return {"t": t, "in": tokens, "out": answer_tokens, "hash_ids": list(range(tokens // UNIT))} | more


def agent_trace(folder, *turns):
    return write(folder, [conversation(*turns) | {"block_size": UNIT}], "agent.json")


def play_one(folder, policy, until_s, *turns):
    agents = Agents(NAMED[policy], read_trace(agent_trace(folder, *turns)), Setup(pods=2))
    agents.join(0)
    agents.run_until(until_s)
    return agents.turns


def test_a_turn_comes_its_recorded_pause_after_the_answer_however_long_and_a_subagent_runs_beside(tmp_path):
    helper = {"t": 40, "type": "subagent", "requests": [turn(0, 600, api_time=2), turn(9, 1200)]}
    first, helper_first, helper_next, second, again = play_one(
        tmp_path, "warmpod", 4990, turn(0, 9000, api_time=30), helper, turn(5000, 20_000)
    )[:5]
    assert helper_first.sent_s == pytest.approx(first.ended_s + 10)
    assert helper_next.sent_s == pytest.approx(helper_first.ended_s + 7)
    assert second.sent_s == pytest.approx(first.ended_s + 4970)
    assert again.sent_s == pytest.approx(second.ended_s, abs=0.5) and again.first_leg.hit_tokens == 0


@pytest.mark.parametrize("policy", ["warmpod", "session", "ceiling"])
@pytest.mark.parametrize(("next_tokens", "hit_tokens"), [(9000, 3584), (3000, 1536)], ids=["kept", "dropped"])
def test_a_next_prompt_hits_through_the_answer_only_if_it_holds_it(tmp_path, policy, next_tokens, hit_tokens):
    turns = play_one(tmp_path, policy, 100, turn(0, 2000, answer_tokens=2000), turn(5, next_tokens))
    assert turns[1].first_leg.hit_tokens == hit_tokens


def test_the_ceiling_runs_no_more_at_once_than_a_device_holds(tmp_path):
    lines = [line(0, list(range(100 * each, 100 * each + 40)), answer_tokens=1000) for each in range(4)]
    requests = arrivals(read_trace(write(tmp_path, lines)), 1, 0)
    roomy, tight = (replay(NAMED["ceiling"], requests, Setup(pods=1, pages=pages), UNIT) for pages in (200, 100))
    assert roomy.ttft_max_s < 5 < 10 < tight.ttft_max_s


def test_sessions_on_one_system_prompt_are_told_apart_although_some_begin_with_a_short_message(tmp_path):
    system, lines = list(range(15)), []
    for number in range(4):
        for session in range(60):
            own = range(1000 * session + 1000, 1000 * session + 1001 + 3 * number + (session % 3 > 0) * 4)
            lines.append(line(1000 * number + session, [*system, *own]))
    [requests] = read_trace(write(tmp_path, lines)).sessions
    assert len({request.session for request in requests[:60]}) == 60
    assert [request.session for request in requests[120:180]] == [request.session for request in requests[180:]]


@pytest.fixture
def long_sessions(tmp_path):
    """Host memory holds about 10 of them."""
    turns = [turn(10 * number, 50_000 + 600 * number, 100) for number in range(30)]
    return read_trace(agent_trace(tmp_path, *turns)), Setup(pods=1, pages=300, host_ratio=4.5)


def test_when_sessions_outgrow_the_cache_the_warm_ones_go_on_and_the_cold_ones_get_their_turn(long_sessions):
    results = {}
    for warm_first in (True, False):
        agents = Agents(replace(NAMED["warmpod"], warm_first=warm_first), *long_sessions)
        for number in range(30):
            agents.join(number)
        agents.run_until(900)
        results[warm_first] = summarize("", agents.turns, agents.router.fleet.gaps, 300, 900)
        served_s = [each.first_leg.first_token_s or 900 for each in agents.turns if each.sent_s < 30]
        assert max(later - earlier for earlier, later in pairwise(sorted(served_s))) < 3 * COLD_TURN_S
    assert results[True].hit_rate > 0.8 > 0.2 > results[False].hit_rate
    assert results[True].turns_per_s > 2 * results[False].turns_per_s


def test_agents_have_all_joined_when_the_measure_begins(long_sessions):
    agents = start_agents(NAMED["ceiling"], *long_sessions, sessions=3)
    agents.run_until(JOINING_S)
    assert {0, JOINING_S / 3, 2 * JOINING_S / 3} <= {each.sent_s for each in agents.turns}


def test_the_command_finds_the_most_sessions_that_meet_the_goal(tmp_path):
    trace = agent_trace(tmp_path, turn(0, 2000, 10), turn(400, 2100, 10), turn(800, 2200, 10))
    options = trace, "--pods", 1, "--policy", "session", "--prefill-tokens-per-s", 100, "--ttft-goal-s", 30, "--json"
    [row] = json.loads(simulate(*options, "--sessions", 4, "--capacity").stdout)
    capacity = row["capacity_sessions"]
    [carried], [too_many] = (json.loads(simulate(*options, "--sessions", n).stdout) for n in (capacity, 2 * capacity))
    assert capacity > 4 and carried["ttft_p90_s"] < 30 < too_many["ttft_p90_s"]
