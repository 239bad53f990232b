import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.support.client import wait_for
from tests.support.pooled import pod_ids
from tests.support.prompts import tokens
from tests.support.real import START_S

MAX_REQUESTS = 5000


@contextmanager
def traffic(cluster, clients=1, pause_s=0.5, answer_tokens=8, prefix=None):
    """Sends requests for as long as the block runs, and raises if any of them failed."""
    stop, prefix = threading.Event(), prefix or tokens(300, "traffic")

    def send():
        for sent in count(1):
            cluster.complete(prefix + tokens(sent % 7, 0), max_tokens=answer_tokens, ignore_eos=True, settle=False)
            if stop.wait(pause_s) or sent == MAX_REQUESTS:
                return sent

    with ThreadPoolExecutor(clients) as threads:
        sending = [threads.submit(send) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
        sent = sum(each.result() for each in sending)
    print(f"{sent} requests, none failed")
    assert sent > clients


def replace_each_pod(cluster, prefix):
    """Drains the two pods in turn, under traffic."""
    with traffic(cluster, prefix=prefix):
        for pod in pod_ids(cluster):
            cluster.http.post(f"/warmpod/pods/{pod}/drain").raise_for_status()
            wait_for(lambda pod=pod: pod not in pod_ids(cluster) and len(pod_ids(cluster)) == 2, START_S, 0.5)
    wait_for(lambda: cluster.status()["state"] == "ready")
