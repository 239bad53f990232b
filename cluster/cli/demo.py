"""The demo's model, and its traffic: a few chats that share two system prompts."""

import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cluster.config.settings import Config
from cluster.errors import WarmpodError
from cluster.launch.waiting import base_url, call

WORDS = ("cache", "prefix", "block", "state", "router", "pod", "token", "layer", "warm", "cold", "hit", "chat")
CHATS = 4
TURNS = 4
SETTLE_S = 10


@contextmanager
def writing_model(folder: str) -> Iterator[Callable[[], None]]:
    """Yields a function that waits for it. Another process writes it, since importing torch takes as long as Ray."""

    def wait() -> None:
        if writer.wait():
            raise WarmpodError("The demo's model could not be written, for the reason above")

    program = "from cluster.cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-P", "-c", program, "tiny-model", "gdn", folder]) as writer:
        try:
            yield wait
        finally:
            writer.kill()


def send_traffic(config: Config, model: str, say: Callable[[str], None]) -> dict[str, Any]:
    """Returns the cluster's status afterwards."""
    rng = random.Random(0)
    url = base_url(config)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}

    systems = [message("system", 200) for _ in range(2)]
    chats = [[systems[index % 2]] for index in range(CHATS)]
    say(f"Sending {CHATS} chats of {TURNS} turns that share two system prompts")
    for _ in range(TURNS):
        for chat in chats:
            chat.append(message("user", 20))
            body = {"model": model, "messages": chat, "max_tokens": 4}
            call(f"{url}/v1/chat/completions", config.admin_key, body, timeout_s=300)
            chat.append(message("assistant", 20))
    deadline = time.monotonic() + SETTLE_S
    while not (status := call(f"{url}/warmpod/status", config.admin_key))["settled"] and time.monotonic() < deadline:
        time.sleep(0.1)
    return dict(status)
