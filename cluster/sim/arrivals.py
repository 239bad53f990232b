"""A trace as one stream of requests at a chosen rate."""

import random
from dataclasses import replace
from itertools import cycle, islice

from cluster.sim.request import Request, Trace

MAX_PAUSE_S = 300  # in a conversation; a longer one would only stretch the replay
ARRIVING_S = 600  # conversations start for this long


def own_rate(trace: Trace) -> float | None:
    """Requests a second, if the trace has a clock."""
    requests = trace.sessions[0]
    span_s = requests[-1].at_s - requests[0].at_s
    return (len(requests) - 1) / span_s if trace.timed and span_s else None


def arrivals(trace: Trace, rate: float, seed: int) -> list[Request]:
    """A timed trace is sped up or slowed down. Conversations start at random, in as many copies as the rate needs."""
    if trace.timed:
        start_s = trace.sessions[0][0].at_s
        stretch = (own_rate(trace) or rate) / rate
        return [replace(each, at_s=(each.at_s - start_s) * stretch) for each in trace.sessions[0]]
    rng = random.Random(seed)
    sessions = trace.sessions
    starts_per_s = rate * len(sessions) / sum(map(len, sessions))
    copies = max(round(starts_per_s * ARRIVING_S), len(sessions))
    stream = []
    start_s = 0.0
    for session in islice(cycle(rng.sample(sessions, len(sessions))), copies):
        start_s += rng.expovariate(starts_per_s)
        at_s = start_s
        before_s = session[0].at_s
        owner = rng.getrandbits(62)
        for request in session:
            at_s = at_s + min(request.at_s - before_s, MAX_PAUSE_S)
            before_s = request.at_s
            stream.append(request.copy_for(owner, at_s))
    return sorted(stream, key=lambda request: request.at_s)
