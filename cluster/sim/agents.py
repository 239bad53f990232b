"""A closed loop: an agent sends each turn a recorded pause after its answer, one conversation after another."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random

from cluster.sim.model.device_cache import Run
from cluster.sim.policies import RoutingPolicy, SimulatedRouter
from cluster.sim.request import Request, Trace
from cluster.sim.results import Goals, Overloaded, Result, Turn, summarize
from cluster.sim.setup import Setup

JOINING_S = 1200  # the agents join one by one for this long
MEASURED_S = 2400  # after that
TICK_S = 0.5  # the fleet runs this long at most before the ended answers are looked at
CHECK_EVERY_S = 300
HOPELESS_SHARE = 0.125  # of all the turns to expect: once so many were late, a goal for the P90 is given up


class Conversation:
    """A turn follows the one before in its session. A subagent's first follows the main session's latest."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.followers: list[list[int]] = [[] for _ in requests]
        latest = {requests[0].session: 0}
        for place, request in enumerate(requests[1:], 1):
            before = latest.get(request.session, latest[requests[0].session])
            self.followers[before].append(place)
            latest[request.session] = place

    def pause_s(self, before: int, place: int) -> float:
        answered_s = self.requests[before].at_s + self.requests[before].took_s
        return max(self.requests[place].at_s - answered_s, 0)


@dataclass(eq=False)
class _Agent:
    conversation: Conversation
    owner: int
    turns_left: int
    leaves_s: float


class Agents:
    def __init__(self, policy: RoutingPolicy, trace: Trace, setup: Setup) -> None:
        self.router = SimulatedRouter(policy, setup, trace.unit_tokens)
        self.turns: list[Turn] = []
        self._conversations = _endless_conversations(trace, Random(setup.seed))
        self._due: list[tuple[float, int, _Agent, int]] = []  # a heap of turns, by the time at which each is sent
        self._numbers = count()
        self._answering: dict[Run, tuple[_Agent, int]] = {}
        self._now_s = 0.0

    def join(self, at_s: float, leaves_s: float = inf) -> None:
        conversation, owner = next(self._conversations)
        agent = _Agent(conversation, owner, len(conversation.requests), leaves_s)
        self._schedule(at_s, agent, 0)

    def run_until(self, time_s: float) -> None:
        while self._now_s < time_s:
            next_turn_s = self._due[0][0] if self._due else inf
            self._now_s = min(time_s, next_turn_s, self._now_s + TICK_S)
            for run in self.router.run_until(self._now_s):
                if run in self._answering:  # or else it is a prefill leg
                    self._go_on(run)
            while self._due and self._due[0][0] <= self._now_s:
                _, _, agent, place = heappop(self._due)
                self._send(agent, place)

    def _schedule(self, at_s: float, agent: _Agent, place: int) -> None:
        if at_s < agent.leaves_s:
            heappush(self._due, (at_s, next(self._numbers), agent, place))

    def _send(self, agent: _Agent, place: int) -> None:
        turn = self.router.send(agent.conversation.requests[place].copy_for(agent.owner, self._now_s))
        self.turns.append(turn)
        self._answering[turn.last_leg] = agent, place

    def _go_on(self, run: Run) -> None:
        assert run.ended_s is not None
        agent, place = self._answering.pop(run)
        for follower in agent.conversation.followers[place]:
            self._schedule(run.ended_s + agent.conversation.pause_s(place, follower), agent, follower)
        agent.turns_left -= 1
        if not agent.turns_left:
            self.join(run.ended_s, agent.leaves_s)


def _endless_conversations(trace: Trace, rng: Random) -> Iterator[tuple[Conversation, int]]:
    """Each with the owner of its copy. The sessions of a timed trace share prefixes, and so one owner for a round."""
    sessions = trace.sessions
    if trace.timed:
        by_session = defaultdict(list)
        for request in trace.sessions[0]:
            by_session[request.session].append(request)
        sessions = list(by_session.values())
    conversations = list(map(Conversation, sessions))
    while True:
        owner_of_round = rng.getrandbits(62)
        for conversation in rng.sample(conversations, len(conversations)):
            yield conversation, owner_of_round if trace.timed else rng.getrandbits(62)


def start_agents(policy: RoutingPolicy, trace: Trace, setup: Setup, sessions: int) -> Agents:
    agents = Agents(policy, trace, setup)
    for number in range(sessions):
        agents.join(number * JOINING_S / sessions)
    return agents


def replay_agents(policy: RoutingPolicy, trace: Trace, setup: Setup, sessions: int, goals: Goals | None) -> Result:
    """Given `goals`, it raises `Overloaded` once the time to the first token is far past its goal."""
    agents = start_agents(policy, trace, setup, sessions)
    end_s = JOINING_S + MEASURED_S
    for now_s in range(JOINING_S + CHECK_EVERY_S, end_s + 1, CHECK_EVERY_S):
        agents.run_until(now_s)
        waits_s = [turn.ttft_s(now_s) for turn in agents.turns if turn.sent_s >= JOINING_S]
        if goals:
            late = sum(wait_s >= goals.ttft_s for wait_s in waits_s)
            expected_turns = len(waits_s) * MEASURED_S / (now_s - JOINING_S)
            if late > HOPELESS_SHARE * expected_turns:
                raise Overloaded("ttft")
    return summarize(policy.name, agents.turns, agents.router.fleet.gaps, JOINING_S, end_s)
