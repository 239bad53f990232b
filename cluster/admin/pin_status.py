"""The pins, as status gives them."""

from typing import Any

from cluster.admin.warming import Warmer
from cluster.protocol.tenancy import tenant_name


def pin_rows(warmer: Warmer) -> list[dict[str, Any]]:
    rows = []
    for name, pin in sorted(warmer.changes.control.current.pins.items()):
        states = {pod.id: warmer.state_on(pod.id, name, pin.model) for pod in warmer.homes(pin)}
        rows.append(
            {
                "id": name,
                "tenant": tenant_name(pin.tenant),
                "model": pin.model,
                "prompt_tokens": pin.prompt_tokens,
                "pods": sorted(pod for pod, state in states.items() if state and state.held),
                "pending": sorted(pod for pod, state in states.items() if not state),
                "over_budget": sorted(pod for pod, state in states.items() if state and not state.held),
                "share": max((state.share for state in states.values() if state), default=None),
            }
        )
    return rows


def pin_problems(rows: list[dict[str, Any]]) -> list[str]:
    return [
        f"The pin {row['id']} does not fit within `pin_share` on {', '.join(row['over_budget'])}."
        for row in rows
        if row["over_budget"]
    ]
