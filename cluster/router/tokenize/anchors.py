"""Where later prompts will leave a chat's own. Each place is found by rendering such a prompt."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.prefix.keys import Call
from cluster.prefix.recent import Recent
from cluster.router.tokenize.breakpoints import STAND_IN, Breakpoint, find_breakpoints, leaving_at
from cluster.router.tokenize.chat import Shape, shared_start
from cluster.router.tokenize.shared_cache import SharedCache
from cluster.routing.placement import CERTAIN, SYSTEM_END, Anchor

MAX_APPLICATIONS = 5_000
MAX_CHATS = 100_000
# The chance that a last message is dropped or rewritten, before an application has shown its habit.
AFTER_ANOTHER_OF_THE_USERS = 0.8
AFTER_AN_ANSWER = 0.05
WEIGHT_TURNS = 2
MIN_CHANCE = 0.15
TRIALS = 3  # for a template that has kept an application's history so far
TRIAL_EVERY = 50
MAX_END_TOKENS = 64
MAX_BREAKPOINTS = 4  # of a request, as in Anthropic's API


@dataclass
class _Application:
    """The chats that begin alike."""

    system_tokens: int
    turns: int = 0
    rewrites: int = 0
    histories_kept: int = 0
    rewritten_end: Sequence[int] = ()  # the tokens that the template last took back from a prompt with a new question


class Anchors:
    def __init__(self, calls: Callable[..., Awaitable[list[Call]]]) -> None:
        self._calls = calls
        self._applications: SharedCache[tuple[str, int], _Application] = SharedCache(MAX_APPLICATIONS)
        self._divergences: SharedCache[int, int] = SharedCache(MAX_CHATS)
        self._breakpoints: SharedCache[int, int] = SharedCache(MAX_CHATS)
        self._whole = Recent(MAX_CHATS)
        self._but_last = Recent(MAX_CHATS)

    async def find(
        self, path: str, body: dict[str, Any], shape: Shape, tokens: Sequence[int], tenant: str | None
    ) -> list[Anchor]:
        async def shared_with_body(other: dict[str, Any]) -> int:
            calls = await self._calls(path, b"", tenant, fields=other)
            return shared_start(tokens, calls[0].prompt.tokens) if calls else 0

        async def shared_with(kept: int, *roles: str) -> int:
            messages = shape.messages[:kept] + [{"role": role, "content": STAND_IN} for role in roles]
            return await shared_with_body(body | {shape.field: messages})

        if (application := self._applications.get((path, shape.chain[0]))) is None:
            application = _Application(await shared_with(shape.leading, "user"))
            self._applications[path, shape.chain[0]] = application
        anchors = [Anchor(application.system_tokens, SYSTEM_END)]
        for name, breakpoint in self._new_places(path, body, shape).items():
            if (position := self._breakpoints.get(name)) is None:
                position = self._breakpoints[name] = await shared_with_body(leaving_at(body, shape, breakpoint))
            anchors.append(Anchor(position, CERTAIN))
        before, last = [None, *(message.get("role") for message in shape.messages[-2:])][-2:]
        chance = self._rewrite_chance(application, shape, last in ("user", "system", "developer") and before == "user")
        if chance >= MIN_CHANCE and len(shape.chain) > 2:
            other = "user" if before == "assistant" else "assistant"
            anchors.append(Anchor(await shared_with(-1, *dict.fromkeys([other, "user"])), chance))

        # A template may render the answers since the user's last words otherwise, once the user speaks again.
        asked = shape.chain[shape.asked]
        looping = shape.asked < len(shape.chain) - 1
        end = application.rewritten_end
        if end and not looping and tokens[-len(end) :] == end:  # as a rule, these begin the answer's reasoning
            self._divergences[asked] = len(tokens) - len(end)
        if last != "assistant" and self._divergences.get(asked) is None:
            kept = application.histories_kept = application.histories_kept + 1
            if kept <= TRIALS or kept % TRIAL_EVERY == 0 or (looping and len(shape.chain) - shape.asked <= 4):
                shared = await shared_with(len(shape.messages), "assistant", "user")
                if 0 < shared < len(tokens):
                    self._divergences[asked] = shared
                    application.histories_kept = 0
                    if not looping and len(tokens) - shared <= MAX_END_TOKENS:
                        application.rewritten_end = tokens[shared:]
        if divergence := self._divergences.get(asked):  # less one, as for the checkpoint of a prompt that ended there
            anchors.append(Anchor(divergence - 1, CERTAIN))
        return anchors

    def _new_places(self, path: str, body: dict[str, Any], shape: Shape) -> dict[int, Breakpoint]:
        """An agent marks the end of each turn. That has a checkpoint anyway, and finding it would render the chat."""
        places = {}
        for breakpoint in find_breakpoints(body, shape):
            in_chain = 0 if breakpoint.message is None else max(breakpoint.message + 1 - shape.leading, 0)
            up_to_here = shape.chain[in_chain]
            ended_a_turn = in_chain and (in_chain == len(shape.chain) - 1 or up_to_here in self._whole)
            if not (breakpoint.ends_message and ended_a_turn):
                places[hash((path, up_to_here, breakpoint))] = breakpoint
        return dict(list(places.items())[-MAX_BREAKPOINTS:])

    def _rewrite_chance(self, application: _Application, shape: Shape, is_note: bool) -> float:
        """The last earlier chat that this one goes on from was either kept whole, or lost its last message."""
        for known in reversed(shape.chain[1:]):
            if known in self._whole or known in self._but_last:
                application.turns += 1
                application.rewrites += known not in self._whole
                break
        self._whole.add(shape.chain[-1:])
        self._but_last.add(shape.chain[1:][-2:-1])
        usual = AFTER_ANOTHER_OF_THE_USERS if is_note else AFTER_AN_ANSWER
        return (application.rewrites + WEIGHT_TURNS * usual) / (application.turns + WEIGHT_TURNS)
