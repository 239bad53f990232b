"""Files in OpenAI's batch format."""

import json
import string
import subprocess
from itertools import pairwise
from random import Random

from cluster.routing.expect import shared_units
from tests.support.agreement import read_log
from tests.support.client import wait_for
from tests.support.real import WARMPOD


def text(length, seed):
    """A tiny model has one token for each of its characters."""
    return "".join(Random(seed).choices(string.ascii_lowercase + "    ", k=length))


def shuffled_batch(prompts, prefixes, prefix_tokens, suffix_tokens):
    """Chats with one message, so that no system prompt shows where a prefix ends."""
    lines = []
    for number in range(prompts):
        prefix = number % prefixes  # their lengths differ, so that they end anywhere in a block
        content = text(prefix_tokens + prefix, prefix) + text(suffix_tokens, f"suffix {number}")
        body = {"model": "tiny", "messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
        lines.append(
            json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body})
        )
    Random(0).shuffle(lines)
    return [f"{line}\n" for line in lines]


def unavoidable_tokens(cluster, lines):
    """Each token after a beginning that no other prompt has had. That is the size of the prompts' tree."""
    bodies = [json.loads(line)["body"] for line in lines]
    prompts = sorted(cluster.http.post("/tokenize", json=body).json()["tokens"] for body in bodies)
    return sum(len(prompt) - shared_units(before, prompt) for before, prompt in pairwise([[], *prompts]))


def run_killed_halfway(cluster, file, output, key):
    """Returns the rows after a second run, and the tokens that the pods computed."""
    before = cluster.settle()["totals"]["computed"]
    command = [WARMPOD, "batch", file, "--output", output, "--url", cluster.url, "--key", key]
    with subprocess.Popen(command) as first_run:
        half = file.read_bytes().count(b"\n") // 2
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") >= half, timeout_s=600, pause_s=0.1)
        first_run.kill()
    subprocess.run(command, check=True)
    return read_log(output), sum(cluster.settle()["totals"]["computed"].values()) - sum(before.values())
