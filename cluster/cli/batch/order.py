"""Puts requests that share a prefix next to each other, and names the one that computes it."""

from collections import defaultdict

from cluster.cli.batch.requests import BatchRequest, Bodies

MIN_SHARED_BYTES = 256  # a shorter prefix is computed sooner than waited for
FIRST_READ_BYTES = 4096


def arrange(requests: list[BatchRequest], bodies: Bodies) -> list[BatchRequest]:
    """It walks the tree of the bodies' prefixes, depth first. The first request of each branch leads the branch."""
    ordered = []
    branches = [(requests, 0)] if requests else []  # each with how many bytes its requests are known to share
    while branches:
        branch, known_bytes = branches.pop()
        first = branch[0]
        if len(branch) == 1:
            ordered.append(first)
            continue
        shared_bytes = first.body_bytes
        for request in branch[1:]:
            shared_bytes = _shared_bytes(bodies, first, request, known_bytes, shared_bytes)
        parts = _split(branch, bodies, shared_bytes)
        if shared_bytes >= MIN_SHARED_BYTES:
            first.shared_bytes.append(shared_bytes)
            first.followers += len(branch) - len(parts[0])
            for part in parts[1:]:
                part[0].leader = first
        branches += [(part, shared_bytes) for part in reversed(parts)]
    return ordered


def _split(branch: list[BatchRequest], bodies: Bodies, shared_bytes: int) -> list[list[BatchRequest]]:
    parts = defaultdict(list)
    for request in branch:
        parts[hash(bodies.read(request, shared_bytes, shared_bytes + MIN_SHARED_BYTES))].append(request)
    if len(parts) == 1:  # their bodies are equal
        return [[request] for request in branch]
    return list(parts.values())


def _shared_bytes(bodies: Bodies, one: BatchRequest, other: BatchRequest, start: int, most: int) -> int:
    """Each read is twice the last, so it reads little more than they share."""
    read_bytes = FIRST_READ_BYTES
    while start < most:
        end = min(start + read_bytes, most)
        ours = bodies.read(one, start, end)
        theirs = bodies.read(other, start, end)
        if ours != theirs:
            return start + _first_difference(ours, theirs)
        start = end
        read_bytes *= 2
    return most


def _first_difference(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    differing_bits = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (differing_bits.bit_length() + 7) // 8
