"""What the habits of a trace's clients cost it."""

from collections import Counter
from dataclasses import dataclass, field

from cluster.sim.request import Trace


@dataclass
class HabitCosts:
    prompt_tokens: int = 0
    new_tokens: int = 0  # that no cache could have held
    tokens: Counter[str] = field(default_factory=Counter)  # of those, by habit
    requests: Counter[str] = field(default_factory=Counter)


def habit_costs(trace: Trace) -> HabitCosts:
    """As a router counts them: the tokens that look new, and come before the prompt's last message."""
    costs = HabitCosts()
    requests = trace.requests
    if not any(request.habit for request in requests):
        return costs
    seen: set[int] = set()
    for request in requests:
        seen_units = next((unit for unit, key in enumerate(request.keys) if key not in seen), len(request.keys))
        seen.update(request.keys[seen_units:])
        seen_tokens = seen_units * trace.unit_tokens
        costs.prompt_tokens += request.tokens
        costs.new_tokens += request.tokens - seen_tokens
        if request.habit and request.habit_end > seen_tokens:
            costs.tokens[request.habit] += request.habit_end - seen_tokens
            costs.requests[request.habit] += 1
    return costs
