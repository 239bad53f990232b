"""Each command's time from start to exit. To time another, add its row to a table, and any new input to `Inputs`."""

import json
import random
import sys
from dataclasses import dataclass
from functools import cache
from statistics import median

import yaml

from scripts.features.rows import Row
from scripts.features.sessions import Session, text
from scripts.speed.starting import time_import, time_program
from tests.support.client import wait_for
from tests.support.real import START_S, WARMPOD, real_cluster

PYTHON = "A command's time, against starting Python"
ONE_REQUEST = "A command's time, against a Python program that makes one HTTP request"
IMPORT = "A command's time, against importing vLLM"
READING = "A command's time, against a Python program that only parses the file"


@dataclass
class Command:
    feature: str
    words: str  # after `warmpod`; each {name} is what that method of `Inputs` gives
    baseline: str
    sizes: tuple[int, ...] = (1,)
    unit: str = ""
    runs: int = 3

    @property
    def interface(self):
        return f"warmpod {self.words}".replace("{", "").replace("}", "")


# They run in this order, with `--url`.
ON_A_CLUSTER = [
    Command("Asking for a second pod", "scale 2", ONE_REQUEST, runs=1),
    Command("A pod's log", "logs {POD}", ONE_REQUEST),
    Command("Status", "status", ONE_REQUEST),
    Command("Usage", "usage", ONE_REQUEST),
    Command("Explaining a chat", "explain {CHAT}", ONE_REQUEST, (1000, 10_000), "tokens"),
    Command("Warming a cached prompt", "warm {PROMPT}", ONE_REQUEST, (1000, 10_000), "tokens"),
    Command("Removing a pin", "unpin {PIN}", ONE_REQUEST),
    Command("A batch job", "batch {BATCH} --output {OUTPUT}", READING, (20, 200), "requests", runs=1),
    Command("Cordoning", "cordon {POD}", ONE_REQUEST),
    Command("Uncordoning", "uncordon {POD}", ONE_REQUEST),
    Command("Reloading", "reload", ONE_REQUEST),
    Command("Checking two pods", "verify", ONE_REQUEST, runs=1),
    Command("Purging", "purge --tenant (default)", ONE_REQUEST, runs=1),
    Command("Draining", "drain {POD}", ONE_REQUEST, runs=1),
]
WITH_EXTERNAL_PODS = [Command("The variables for a server", "join", ONE_REQUEST)]
ALONE = [
    Command("Help", "--help", PYTHON),
    Command("The version", "--version", PYTHON),
    Command("Replaying a trace", "simulate {TRACE} --policy warmpod", READING, (300, 3000), "requests", runs=1),
    Command("Checking a node", "doctor", IMPORT, runs=1),
    Command("A launch file", "deploy render --config {CONFIG} --target kuberay", IMPORT, (2, 20), "groups", runs=1),
    Command("A tiny model", "tiny-model gdn {DIR}", IMPORT, runs=1),
    Command("Tracing a log", "trace {LOG} --model {DIR} --output {OUTPUT}", IMPORT, (200, 2000), "requests", runs=1),
    Command("The whole demo", "demo", IMPORT, runs=1),
]


@dataclass
class Inputs:
    folder: object
    seed: int
    size: int
    cluster: object = None

    def __getitem__(self, name):
        return getattr(self, name.lower())()

    def pod(self):
        """It waits for the second pod to start, since a model's last pod cannot be cordoned."""

        def started():
            return [pod["id"] for pod in self.cluster.status()["pods"] if pod["state"] != "starting"]

        wait_for(lambda: len(started()) == 2, START_S, 0.5)
        return min(started())

    def pin(self):
        body = {"messages": [{"role": "system", "content": text(random.Random(self.seed), 500)}]}
        return self.cluster.http.post("/warmpod/warm?pin=true", json=body).raise_for_status().json()["pin"]

    def chat(self):
        return self._file("chat.json", json.dumps(Session(self.seed, self.size).body("/v1/chat/completions")))

    def prompt(self):
        return self._file("prompt.txt", "Read this code.\n" + text(random.Random(self.seed), self.size))

    def trace(self):
        """In Mooncake's format. Each chat has ten turns, a minute apart, and the load does not depend on the size."""
        lines = []
        for chat in range(self.size // 10):
            for turn in range(10):
                blocks = [0, *(1000 * (chat + 1) + block for block in range(4 + 2 * turn))]
                lengths = {"input_length": 512 * len(blocks), "output_length": 200}
                lines.append({"timestamp": 1000 * (5 * chat + 60 * turn), "hash_ids": blocks} | lengths)
        lines.sort(key=lambda line: line["timestamp"])
        return self._file("input.jsonl", "\n".join(map(json.dumps, lines)))

    def log(self):
        return self._file("log.jsonl", "\n".join(map(json.dumps, self._short_chats())))

    def batch(self):
        requests = [
            {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            for number, body in enumerate(self._short_chats())
        ]
        return self._file("input.jsonl", "\n".join(map(json.dumps, requests)))

    def output(self):
        return self.folder / f"output-{self.size}.jsonl"

    def _short_chats(self):
        """Each ten of them share a system prompt."""
        for number in range(self.size):
            system = {"role": "system", "content": text(random.Random(f"{self.seed} {number // 10}"), 300)}
            question = {"role": "user", "content": text(random.Random(f"{self.seed} question {number}"), 50)}
            yield {"model": "tiny", "messages": [system, question], "max_tokens": 4}

    def config(self):
        flags = "--max-num-seqs {}".format
        groups = [{"name": f"group{each}", "pods": 1, "vllm_flags": flags(8 + each)} for each in range(self.size)]
        settings = {"model": "Qwen/Qwen3.5-9B", "image": "example.com/warmpod:cuda", "pod_groups": groups}
        return self._file("fleet.yaml", yaml.safe_dump(settings))

    def dir(self):
        return self.folder / "written"

    def _file(self, name, content):
        (self.folder / name).write_text(content)
        return self.folder / name


@cache
def import_s():
    return time_import()


def baseline_s(command, inputs):
    if command.baseline == IMPORT:
        return import_s()
    program = "pass"
    if command.baseline == ONE_REQUEST:
        address = inputs.cluster.url.removeprefix("http://")
        program = f"import http.client as h; c = h.HTTPConnection('{address}'); c.request('GET', '/health')"
        program += "; c.getresponse().read()"
    if command.baseline == READING:  # the file that the command was given
        program = f"import json; [json.loads(line) for line in open({str(inputs.folder / 'input.jsonl')!r})]"
    return median(time_program(sys.executable, "-c", program) for _ in range(3))


def run(commands, folder, seed, cluster=None):
    rows = []
    url = ["--url", cluster.url] if cluster else []
    for command in commands:
        for size in command.sizes:
            inputs = Inputs(folder, seed, size, cluster)
            least_s = None
            times = []
            for _ in range(command.runs):
                words = [word.format_map(inputs) for word in command.words.split()]
                least_s = least_s or baseline_s(command, inputs)  # first, while the cluster is still as it was
                times.append(time_program(WARMPOD, *words, *url))
            row = Row(command.feature, command.interface, size, command.unit, median(times), command.baseline, least_s)
            rows.append(row)
    return rows


def run_with_external_pods(folder, seed):
    groups = [{"name": "old", "external": True, "pods": 1}]
    with real_cluster(folder, str(folder / "model"), tier=None, pod_groups=groups) as cluster:
        return run(WITH_EXTERNAL_PODS, folder, seed, cluster)


def serve_row(start_s):
    return Row("Starting one pod", "warmpod serve", 1, "", start_s, IMPORT, import_s())
