"""A trace's requests, and the keys that name their prefixes."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

from msgspec import Meta, ValidationError, convert

from cluster.errors import WarmpodError
from cluster.routing.placement import Anchor

MAX_TOKENS = 1 << 24
T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Size = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Time = Annotated[float, Meta(ge=0, le=1e15)]


@dataclass(frozen=True, slots=True)
class Request:
    at_s: float
    tokens: int
    answer_tokens: int
    keys: Sequence[int]  # one for each whole unit
    anchors: tuple[Anchor, ...] = ()
    session: int = 0  # a subagent has its own
    took_s: float = 0  # as it was recorded
    answer_keys: Sequence[int] = ()  # they follow `keys`, if the session's next prompt holds the answer
    habit: str | None = None  # of its client, which makes known text look new
    habit_end: int = 0  # its last message begins here, and is new whatever the habit

    def copy_for(self, owner: int, at_s: float) -> "Request":
        """Two owners' copies share no key and no session."""
        return replace(
            self,
            at_s=at_s,
            keys=[key ^ owner for key in self.keys],
            session=self.session ^ owner,
            answer_keys=[key ^ owner for key in self.answer_keys],
        )


@dataclass
class Trace:
    unit_tokens: int
    sessions: list[list[Request]]
    timed: bool  # one session, with its own clock; or else conversations whose starts were not recorded
    assumptions: list[str] = field(default_factory=list)  # for what the file does not say

    @property
    def requests(self) -> list[Request]:
        return [request for session in self.sessions for request in session]


def checked(where: str, record: Any, kind: type[T]) -> T:
    try:
        return convert(record, kind, strict=False)
    except (ValidationError, RecursionError, UnicodeError) as error:
        raise WarmpodError(f"{where}: {error}") from error


def chained(ids: Iterable[int], key: int) -> "array[int]":
    """The keys that follow `key`. Each names all before it, which a trace's own ids need not."""
    return array("q", [key := hash((key, each)) & (1 << 62) - 1 for each in ids])
