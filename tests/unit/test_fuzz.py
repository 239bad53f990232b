"""No input crashes a parser of ours. FUZZ_EXAMPLES lengthens the run."""

import json
import os
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from cluster.config.config_file import SECTIONS, load_config
from cluster.config.settings import Config, Limits
from cluster.errors import WarmpodError
from cluster.index.counters import Counters
from cluster.index.history import decode_all
from cluster.index.mirror import Mirror, MirroredPod
from cluster.index.schema import STORE_LAYOUT, Progress, Update
from cluster.pool.store.catalog import Catalog
from cluster.prefix.holders import Holders
from cluster.prefix.holdings import Change, Holdings
from cluster.protocol.pod_info import PodInfo
from cluster.protocol.reports import StoreNews
from cluster.router.checks import fit
from cluster.router.checks.body import model_of, parse_body
from cluster.router.checks.routes import RENDERED_ROUTES
from cluster.router.checks.weight import BATCH_FIELDS, check_logprobs, weigh
from cluster.router.refusal import Refusal
from cluster.router.response_ids import ResponseIds
from cluster.router.streams.resume import STATEFUL, can_resume
from cluster.router.tokenize.chat import SETTINGS, shape_of
from cluster.router.tokenize.media import without_media
from cluster.sim.arrivals import arrivals
from cluster.sim.policies import POLICIES
from cluster.sim.replay import check_fit, replay
from cluster.sim.setup import Setup
from cluster.sim.traces import read_trace
from tests.support.fake import LAYOUT, NAMES, info
from tests.support.steps import finish

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)), suppress_health_check=list(HealthCheck))


def values(*words):
    """JSON made mostly of the words that a parser knows."""
    word = st.sampled_from(sorted(words)) | st.text(max_size=4)
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | word
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(word, inner, max_size=5))


@st.composite
def altered(draw, value, others):
    """The value with one of its parts replaced."""
    if isinstance(value, dict | list) and value and draw(st.integers(0, 5)):
        place, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
        copy[place] = draw(altered(value[place], others))
        return copy
    return draw(others)


@st.composite
def damaged(draw, data):
    data = bytearray(draw(data))
    for _ in range(draw(st.integers(0, 2))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


def as_json(strategy):
    return damaged(strategy.map(lambda value: json.dumps(value).encode()))


PARTS = [
    {"type": "text", "text": "a"},
    {"type": "image_url"},
    {"type": "tool_result", "tool_use_id": "1", "content": []},
]
CHAT = {"messages": [{"role": "system", "content": "a"}, {"role": "user", "content": PARTS}], "n": 1, "stream": True}
CHAT |= {"prompt": ["a"], "input": "a", "vllm_xargs": {}, "system": PARTS, "response_format": None}
CHAT |= {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1, "max_tokens": 9, "tools": []}
FIELDS = values(*CHAT, *BATCH_FIELDS, *SETTINGS, *STATEFUL, "role", "content", "type", "text", "user")


@fuzz
@given(st.sampled_from(sorted(RENDERED_ROUTES)), as_json(altered(CHAT, FIELDS) | FIELDS))
def test_requests(path, raw):
    with suppress(Refusal):
        body, sent = parse_body(path, raw, Limits())
        assert sent == raw or "kv_transfer_params" not in json.loads(sent)
        assert isinstance(model_of(body, raw), str | None)
        if body is not None:
            assert can_resume(path, body) in (False, True)
            assert 1 <= weigh(path, body, slots=64) <= 64
            check_logprobs(path, body, 10, 1000, Limits())
            fit.check_fit(path, body, 1000, Limits(), len)
            shape = shape_of(without_media(body, "A").body, len(raw), None)
            assert shape is None or 0 <= shape.asked < len(shape.chain)


@fuzz
@given(damaged(st.just(ResponseIds("secret", True).new("pod-1", "one").encode())))
def test_response_ids(raw):
    with suppress(Refusal):
        assert ResponseIds("secret", True).pod_of(raw.decode("latin-1"), "one") == "pod-1"


def packed(*records):
    plain = [msgpack.decode(msgpack.encode(record)) for record in records]
    fitting = values("number", "changes").filter(lambda value: _packs(value))
    return damaged(st.one_of([altered(each, fitting) for each in plain]).map(msgpack.encode))


def _packs(value):
    with suppress(OverflowError, UnicodeEncodeError):
        return msgpack.encode(value)


@fuzz
@given(packed(Update(1, [Change(0, [1, 2], [3])], ["ticket"]), info("a"), Progress(1, Counters(1), [[1], [2]])))
def test_events(record):
    mirror, pod = Mirror(None, NAMES, lambda ticket: None), MirroredPod(info("a"))
    mirror.holders[LAYOUT] = Holders(LAYOUT)
    mirror.holders[LAYOUT].add_pod("a")
    if update := finish(mirror._decode(pod, record)):
        finish(mirror._apply(pod, update))
    assert mirror.unreadable_updates == (update is None)
    for kind in (PodInfo, Progress):
        assert all(isinstance(each, kind) for each in decode_all({"a": record}, kind).values())


PIECE = f"{'a' * 32}-0-{'b' * 64}-0of2"


@fuzz
@given(st.lists(damaged(st.sampled_from([PIECE.encode(), PIECE.replace("-0of", "-1of").encode()])), max_size=6))
def test_stored_entries(names):
    holdings, names = Holdings(STORE_LAYOUT), [name.decode("latin-1") for name in names]
    catalog = Catalog(holdings, lambda name: "")
    catalog.apply(StoreNews([(name, 10) for name in names], superseded=names))
    catalog.apply(StoreNews(lost=names[:1]))
    catalog.evict({"": 0})
    assert (len(catalog), catalog.used_bytes.total(), holdings.entries()) == (0, 0, [0])


FILE = {"model": "m", "vllm_flags": ["--a 1"], "tier": "host", "redis": "redis://a", "tenants": {"one": ["1"]}}
FILE |= {"pod_groups": [{"name": "a", "pods": 2, "env": {"A": "1"}}], "limits": {"body": "9MiB"}, "record": "file"}
KEYS = values(*Config.model_fields, *(name for section in SECTIONS.values() for name in section.model_fields), "~x")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


@fuzz
@given(data=damaged((altered(FILE, KEYS) | KEYS).map(lambda value: yaml.safe_dump(value).encode())))
def test_config(file, data):
    file.write_bytes(data)
    with suppress(WarmpodError):
        assert load_config(file, {}).groups


LINE = {"timestamp": 5, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3], "anchors": [[600, 0.5]]}
TURN = {"t": 1, "in": 130, "out": 2, "hash_ids": [1, 2]}
AGENT = {"block_size": 64, "tool_tokens": 9, "requests": [TURN, {"t": 2, "requests": [TURN]}]}
NUMBERS = st.integers(-1, 3000) | values(*LINE, *TURN, *AGENT)


@fuzz
@given(data=as_json(altered([LINE, LINE | {"timestamp": 9}], NUMBERS) | altered(AGENT, NUMBERS)))
def test_traces(file, data):
    file.write_bytes(data)
    with suppress(WarmpodError):
        trace, setup = read_trace(file), Setup(pods=2, pages=40)
        check_fit(requests := arrivals(trace, 0.01, 0), setup, trace.unit_tokens)
        assert 0 <= replay(POLICIES[0], requests, setup, trace.unit_tokens).hit_rate < 1
