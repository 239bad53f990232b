from msgspec import json

from cluster.protocol.hints import Hints, MissBounds, SchedulerHints, decode_hints


def test_a_field_that_a_later_release_adds_or_leaves_out_does_no_harm():
    hints = Hints("r", "r-1", miss_bounds=[MissBounds(20, 1)], scheduler_hints=SchedulerHints(16, tenant="tenant"))
    fields = json.decode(json.encode(hints))
    later = {"role": "decode"} | fields | {"scheduler_hints": {"rank": 3} | fields["scheduler_hints"]}
    del later["weight"]
    assert decode_hints(json.encode(later).decode()) == hints
