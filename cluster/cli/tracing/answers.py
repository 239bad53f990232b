"""The lengths of answers that a log does not give. A chat's next turn holds the answer to the turn before."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from cluster.router.checks.weight import answer_limit
from cluster.router.tokenize.chat import SYSTEM_ROLES, shape_of
from cluster.routing.cost import USUAL_ANSWER_TOKENS
from cluster.sim.request_logs import PROMPT_FIELDS, LoggedRequest

ANSWER_ITEMS = ("function_call", "reasoning")  # of the Responses API, which have no role
LABELS = {"role", "type", "id", "call_id", "status", "signature", "cache_control", "encrypted_content"}


@dataclass(slots=True)
class _Answer:
    tokens: int | None
    limit: int  # 0 for none


class Answers:
    def __init__(self, count_tokens: Callable[[str], int]) -> None:
        self._count_tokens = count_tokens
        self._answers: list[_Answer] = []
        self._awaited: dict[int, _Answer] = {}  # by the chat that each answers
        self.found = 0  # in next turns

    @property
    def unknown(self) -> int:
        return sum(answer.tokens is None for answer in self._answers)

    @property
    def usual_tokens(self) -> int:
        known = [answer.tokens for answer in self._answers if answer.tokens is not None]
        return round(sum(known) / len(known)) if known else USUAL_ANSWER_TOKENS

    def add(self, logged: LoggedRequest, prompts: int) -> None:
        if logged.answer_tokens is not None:
            self._answers += [_Answer(logged.answer_tokens // prompts, 0)] * prompts
            return
        answer = _Answer(None, answer_limit(logged.body))
        self._answers += [answer] * prompts
        self._follow_chat(logged, answer)

    def lengths(self) -> Iterator[int]:
        """One for each prompt that was added."""
        usual_tokens = self.usual_tokens
        for answer in self._answers:
            tokens = usual_tokens if answer.tokens is None else answer.tokens
            yield min(tokens, answer.limit or tokens)

    def _follow_chat(self, logged: LoggedRequest, answer: _Answer) -> None:
        """System messages are left out, since they may change from turn to turn."""
        given = logged.body[PROMPT_FIELDS[logged.route]]
        if not isinstance(given, list):
            return
        messages = [each for each in given if isinstance(each, dict) and each.get("role") not in SYSTEM_ROLES]
        if not (shape := shape_of({"messages": messages}, 1, str(logged.tenant))):
            return
        for answered in reversed(range(1, len(messages))):
            if _is_answer(messages[answered]) and (earlier := self._awaited.pop(shape.chain[answered], None)):
                said = list(takewhile(_is_answer, messages[answered:]))
                earlier.tokens = self._count_tokens("\n".join(_texts(said)))
                self.found += 1
                break
        self._awaited[shape.chain[-1]] = answer


def _is_answer(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" or message.get("type") in ANSWER_ITEMS


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in LABELS]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
