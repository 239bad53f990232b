"""Follows a stream's tokens, so that another pod can go on with it.

That pod's front end replays the tokens so far as if it had generated them, so stop strings, parsers and usage see the
whole answer. What the client has already is cut from the start of its stream.
"""

from collections import Counter
from typing import Any

from msgspec import json

RESUMABLE_ROUTES = ("/v1/chat/completions", "/v1/completions")
# With any of these, the engine holds a state that the tokens do not give back, or the answer is not only theirs.
STATEFUL = (
    *("tools", "functions", "structured_outputs", "structural_tag", "thinking_token_budget"),
    *("use_beam_search", "echo", "prompt_embeds"),
)
DONE = b"data: [DONE]\n\n"


def can_resume(path: str, body: dict[str, Any]) -> bool:
    prompt = body.get("prompt")
    return (
        path in RESUMABLE_ROUTES
        and body.get("stream") is True
        and body.get("n") in (None, 1)
        and not (isinstance(prompt, list) and len(prompt) > 1 and type(prompt[0]) is not int)
        and body.get("response_format") in (None, {"type": "text"})
        and body.get("prompt_logprobs") is None
        and not any(map(body.get, STATEFUL))
    )


class Resumer:
    def __init__(self, body: dict[str, Any]) -> None:
        self.tokens: list[int] = []
        self.finished = False  # the last token has been sent
        self._shows_ids = bool(body.get("return_token_ids"))
        options = body.get("stream_options")
        self._owes_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self._done = False
        self._first: dict[str, Any] = {}
        self._prompt_tokens = 0
        self._sent: Counter[str] = Counter()  # characters in each text field
        self._repeated: Counter[str] = Counter()  # how much of each field the present pod has yet to repeat
        self._resumed = False

    def restart(self) -> None:
        self._repeated = self._sent + Counter(token_ids=len(self.tokens))
        self._resumed = bool(self._first)

    def follow(self, events: bytes) -> bytes:
        """Takes whole events, and returns what the client gets for them."""
        return b"".join(map(self._follow_one, events.split(b"\n\n")[:-1]))

    def ending(self) -> bytes:
        """For a stream that broke after its last token."""
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": len(self.tokens)}
        usage = self._first | {"choices": [], "usage": counts | {"total_tokens": sum(counts.values())}}
        if self._done:
            return b""
        return _event(usage) + DONE if self._owes_usage else DONE

    def _follow_one(self, event: bytes) -> bytes:
        if not event.startswith(b"data: {") or "choices" not in (chunk := json.decode(event[6:])):
            self._done |= event + b"\n\n" == DONE
            self.finished |= self._done
            return event + b"\n\n"
        self._first = self._first or {
            name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk
        }
        chunk |= self._first
        self._owes_usage &= bool(chunk["choices"])
        for holder in (chunk, *chunk["choices"]):
            self._prompt_tokens = len(holder.get("prompt_token_ids") or ()) or self._prompt_tokens
            if "prompt_token_ids" in holder and (self._resumed or not self._shows_ids):
                holder["prompt_token_ids"] = None
        news = [self._cut(choice) for choice in chunk["choices"]]
        return b"" if self._resumed and news == [False] else _event(chunk)

    def _cut(self, choice: dict[str, Any]) -> bool:
        """Says whether anything is left of it."""
        ids = choice.get("token_ids") or []
        delta = choice.get("delta", choice)
        known = self._take("token_ids", len(ids))
        self.tokens += ids[known:]
        if "token_ids" in choice:
            choice["token_ids"] = ids[known:] if self._shows_ids and ids else None
        for entries in (choice.get("logprobs") or {}).values():
            if isinstance(entries, list):
                del entries[:known]
        texts = [name for name in ("text", "content", "reasoning", "reasoning_content") if delta.get(name)]
        for name in texts:
            delta[name] = delta[name][self._take(name, len(delta[name])) :]
            self._sent[name] += len(delta[name])
        self.finished |= bool(choice.get("finish_reason"))
        return bool(ids[known:] or self.finished or any(delta[name] for name in texts))

    def _take(self, name: str, length: int) -> int:
        taken = min(self._repeated[name], length)
        self._repeated[name] -= taken
        return taken


def _event(chunk: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.encode(chunk)
