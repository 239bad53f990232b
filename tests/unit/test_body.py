"""A router reads a body as the engine does, whichever of its two parsers takes it."""

import json

import pytest

from cluster.config.settings import Limits
from cluster.router.checks.body import parse_body
from cluster.router.refusal import Refusal

VALUES = [
    *("1.0", "-0", "-0.0", "1E2", "0.1234567890123456789", "1e999", "NaN", "-Infinity", str(2**64), str(-(10**40))),
    *(r'"\u0000\/é\ud83d\ude00"', '{"a": 1, "b": 2, "a": 3}', r'{"\u0061": 1}'),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("value", VALUES)
def test_every_spelling_reads_as_in_the_engine(value, encoding):
    raw = f'{{"field": {value}}}\r\n'.encode(encoding)
    body, sent = parse_body("/v1/completions", raw, Limits())
    assert (repr(body), sent) == (repr(json.loads(raw)), raw)


@pytest.mark.parametrize("innermost", ["[]", "{}", "[1, 2]", '{"a": 1}'])
def test_the_limit_on_nesting_is_exact(innermost):
    def parse(levels):
        raw = '{"a": ' + "[0, " * (levels - 2) + innermost + "]" * (levels - 2) + "}"
        return parse_body("/v1/completions", raw.encode(), Limits(nesting=8))

    assert parse(8)[0]
    with pytest.raises(Refusal, match="nested deeper"):
        parse(9)
