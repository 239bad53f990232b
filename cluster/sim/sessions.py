"""Finds the sessions of a trace that does not name them."""

from dataclasses import replace
from itertools import pairwise

from cluster.sim.request import Request

MAX_BRANCHES = 2  # a prompt's end from which more prompts go their own ways is a prefix that sessions share


def with_sessions(requests: list[Request]) -> list[Request]:
    """A request belongs to the session of the longest earlier prompt that it goes on from."""
    branches: dict[int, set[int]] = {key: set() for request in requests for key in request.keys[-2:]}
    for request in requests:
        for key, following in pairwise(request.keys):
            if key in branches:
                branches[key].add(following)
    by_end: dict[int, int] = {}
    labelled = []
    for new_session, request in enumerate(requests):
        session = next((by_end[key] for key in reversed(request.keys[1:]) if key in by_end), new_session)
        for key in reversed(request.keys[-2:]):
            if len(branches[key]) > MAX_BRANCHES:
                break
            by_end[key] = session
        labelled.append(replace(request, session=session))
    return labelled
