"""Which groups can be given the roles prefill and decode."""

import pytest

from cluster.config.config_file import load_config
from cluster.errors import WarmpodError
from cluster.launch.serve_file import serve_config


def render(prefill=(), decode=(), **settings):
    groups = [{"name": "p", "role": "Prefill", **dict(prefill)}, {"name": "d", "role": "decode", **dict(decode)}]
    return serve_config(load_config(None, {"model": "m", "device": "cuda", "pod_groups": groups} | settings))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tier": "off"}, "`tier` is off"),
        ({"peer_restore": False}, "`peer_restore` is off"),
        ({"device": "310p"}, "refuses every KV connector"),
        ({"decode": {"device": "910b"}}, "`p` runs on cuda and `d` on 910b"),
        ({"decode": {"vllm_flags": "-tp 2"}}, "--tensor-parallel-size is 1 in `p` and 2 in `d`"),
        ({"prefill": {"vllm_flags": "--kv_cache_dtype=fp8"}}, "--kv-cache-dtype is fp8 in `p` and auto in `d`"),
        ({"decode": {"role": None, "vllm_flags": "--no-enable-prefix-caching"}}, "leaves `d` without the pooled cache"),
        ({"decode": {"role": "prefill"}}, "also needs a group with `role: decode`"),
        ({"prefill": {"role": "decode"}}, "also needs a group with `role: prefill`"),
        ({"prefill": {"role": "producer"}}, "should be 'prefill' or 'decode'"),
    ],
)
def test_groups_that_cannot_restore_from_each_other_are_refused_with_the_reason(settings, reason):
    with pytest.raises(WarmpodError, match=reason):
        render(**settings)


@pytest.mark.parametrize(
    "flags", ['--kv-transfer-config {"kv_role": "kv_producer"}', "--kv-transfer-config.kv_role kv_consumer"]
)
def test_an_operators_own_producer_or_consumer_is_pointed_to_roles(flags):
    with pytest.raises(WarmpodError, match="`role: prefill`"):
        render(pod_groups=[], vllm_flags=[flags])


def test_roles_may_differ_in_how_they_batch_and_reach_their_pods_and_autoscalers():
    prefill = {"vllm_flags": "--max-num-batched-tokens 16384 -tp 1", "pods": 1, "max_pods": 4}
    routers, *groups = render(prefill, {"vllm_flags": "--max-num-seqs 512"}, split_tokens=2000)["applications"]
    assert routers["args"]["split_tokens"] == 2000
    assert [each["args"]["models"][0]["pod_groups"][0]["role"] for each in groups] == ["prefill", "decode"]
    assert groups[0]["deployments"][0]["autoscaling_config"]["policy"]["policy_kwargs"]["role"] == "prefill"
