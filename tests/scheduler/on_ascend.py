"""Pods' flags, hook and connector under the Ascend plugin's own code. test_ascend.py runs this on each chip."""

import pickle
import random
from collections import Counter
from unittest import mock

import pytest
import torch
import vllm
from vllm.config import KVTransferConfig

from cluster.config import ascend
from cluster.config.vllm_releases import release_of
from cluster.engine.connector import lookup
from cluster.pod import pool_args
from cluster.pod.supervisor.fallback import refuses_connector
from cluster.pool import pieces
from cluster.prefix.keys import Prompt
from cluster.protocol.reports import POOL_VARIABLE, PoolSettings
from tests.scheduler.test_self_test import CHECKS, SchedulerTrial
from tests.support.npu_engine import CHIP, NpuEngine, checked_config, pod_args, start_core
from tests.support.private_names import ASCEND_NAMES, exists
from tests.support.prompts import mixed_prompts, tokens
from tests.support.scheduler import IS_030, Engine, Index

only_910b = pytest.mark.skipif(CHIP != "910b", reason="the 310P has no pool")
only_310p = pytest.mark.skipif(CHIP != "310p", reason="a rule of the 310P")
# Steps that are no multiple of a block, and a cache that soon evicts.
SMALL = "--max-model-len 4096 --max-num-batched-tokens 600 --max-num-seqs 8 --num-gpu-blocks-override 100"
PROMPT = Prompt(tokens(1500, "ascend"))


@pytest.fixture
def pod(tiny_model, tmp_path, monkeypatch):
    for module, name in [(lookup, "DEADLINE_S"), (pieces, "LOAD_GRACE_S")]:
        monkeypatch.setattr(module, name, 600)  # a pause of this process is no fault of the store

    def start(flags=SMALL, kind="gdn", pooled=True, store=None):
        pool = PoolSettings(host_bytes=1 << 25, store=store and str(store)) if pooled else None
        return NpuEngine(tiny_model(kind), flags, pool)

    return start


@pytest.fixture
def pooled_args(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv(POOL_VARIABLE, "")
    args, _ = pod_args(tiny_model("gdn"), pool=PoolSettings(host_bytes=1, folder=str(tmp_path)))
    return args


def test_the_plugin_has_each_name_that_is_listed_for_it_and_no_other():
    release = release_of(vllm.__version__)
    assert [name for name in ASCEND_NAMES if exists(name) != (release in name.releases)] == []


async def test_a_hybrid_starts_with_the_hook_and_passes_the_self_test(pod):
    engine = pod()
    assert engine.hello.problems == []
    assert [group.kind for group in engine.hello.layout.groups] == ["full", "mamba"]
    assert (bool(engine.hello.pool), bool(engine.note)) == (CHIP == "910b", CHIP == "310p")
    client = SchedulerTrial(engine, max_tokens=4000)
    for check in CHECKS:
        await check(client)


@pytest.mark.parametrize("scheduling", ["--async-scheduling", "--no-async-scheduling"])
@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=only_910b)], ids=["alone", "pooled"])
def test_every_predicted_hit_of_a_hybrid_equals_the_plugins(pod, pooled, scheduling):
    engine, rng = pod(f"{SMALL} {scheduling}", pooled=pooled), random.Random(0)
    assert engine.scheduler.defer_block_free == (pooled and scheduling == "--async-scheduling")
    index, kinds = Index(engine), Counter()
    for prompt_tokens, salt in mixed_prompts(CHIP, 150, engine.hello.layout.block_tokens, longest_blocks=8):
        prompt = Prompt(prompt_tokens, salt)
        if rng.random() < 0.15:  # company that shares blocks and steps
            for n in range(3):
                engine.add(Prompt(prompt_tokens + tokens(n * 100, n), salt), 5)
            engine.finish()
        [predicted] = index.predict(prompt)
        request = engine.add(prompt, rng.choice([1, 5]))
        engine.finish()
        assert predicted == engine.hits[request]
        kinds["restored" if engine.external[request] else "local" if predicted else "cold"] += 1
    assert min(kinds["cold"], kinds["local"]) > 15 and (kinds["restored"] > 2) == pooled
    assert not engine.faults


@only_310p
def test_a_warm_prefix_and_two_long_prompts_hit_16128_of_20500(pod):
    engine, prefix = pod("--block-size 384 --num-gpu-blocks-override 400"), tokens(8192, "prefix")
    engine.run(Prompt(prefix))
    index, first_message = Index(engine), len(engine.messages)
    for seed in (1, 2):
        prompt = Prompt(prefix + tokens(10250 - 8192, seed))
        assert index.predict(prompt) == [engine.run(prompt, answer_tokens=5)] == [8064]
    prefills = [prefill for report in engine.messages[first_message:] for prefill in report.prefills]
    assert (sum(each.local_tokens for each in prefills), sum(each.prompt_tokens for each in prefills)) == (16128, 20500)


@only_910b
@pytest.mark.parametrize(("kind", "restored"), [("gdn", 1488), ("attention", 1408)])
def test_another_pod_restores_all_that_a_local_hit_reuses(pod, tmp_path, kind, restored):
    a, b = (pod(kind=kind, store=tmp_path) for _ in range(2))
    assert [a.run(PROMPT), a.run(PROMPT), b.run(PROMPT, answer_tokens=3)] == [0, restored, restored]
    assert list(b.external.values()) == [restored]


@only_910b
def test_a_failed_restore_of_a_hybrid_is_computed(pod, tmp_path):
    a, b = (pod(store=tmp_path) for _ in range(2))
    a.run(PROMPT)
    for piece in tmp_path.glob("warmpod-store/*/*"):
        piece.write_bytes(piece.read_bytes()[:-9])
    request = b.add(PROMPT, answer_tokens=3)
    b.finish()
    assert (b.answers[request], b.hits[request], b.faults["failed_restores"]) == ([7, 7, 7], 0, 1)
    assert b.run(PROMPT) == 1488


@only_910b
def test_the_plugin_refuses_the_policy_that_other_devices_get(pooled_args):
    pooled_args.kv_transfer_config.kv_load_failure_policy = "recompute"
    with pytest.raises(ValueError, match="Hybrid models do not support recompute"):
        checked_config(pooled_args)


@only_910b
def test_the_pool_changes_no_quantization(pooled_args):
    from vllm_ascend.quantization.methods.kv_cache.kv_c8 import AscendC8KVCacheAttentionMethod
    from vllm_ascend.quantization.methods.w8a8.w8a8_pdmix import AscendW8A8PDMixLinearMethod

    def choices(transfer_config):
        config = checked_config(pooled_args)
        config.kv_transfer_config = pickle.loads(pickle.dumps(transfer_config))  # as a worker gets it
        config.quant_config = mock.Mock()
        layer = torch.nn.Module()
        layer.kv_cache_torch_dtype = torch.float16
        with vllm.config.set_current_vllm_config(config):
            AscendC8KVCacheAttentionMethod({}, "layer").create_weights(layer)
            return layer.kv_cache_torch_dtype, AscendW8A8PDMixLinearMethod()._is_kv_consumer

    ours = checked_config(pooled_args).kv_transfer_config
    assert choices(ours) == choices(None) == (torch.int8, False)
    assert choices(KVTransferConfig(kv_connector="PoolConnector", kv_role="kv_both")) == (torch.float16, True)


def hits_of_branches(engine):
    """The prompt takes three steps. Its branches leave it at each block's edge, from the last to the first."""
    engine.run(PROMPT)
    return [engine.run(Prompt([*PROMPT.tokens[:shared], 0])) for shared in range(1280, 0, -256)]


@only_910b
def test_later_chunks_leave_the_same_checkpoints_with_the_pool_as_without(pod):
    hits = hits_of_branches(pod())
    assert hits == hits_of_branches(pod(pooled=False))
    assert hits[0] == 1280


@only_910b
@pytest.mark.skipif(not IS_030, reason="later plugins leave a consumer's chunks to vLLM")
def test_with_a_connector_that_has_a_role_only_the_hook_keeps_states_right(pod, monkeypatch):
    monkeypatch.setattr(pool_args, "RolelessTransferConfig", KVTransferConfig)
    assert hits_of_branches(pod())[0] == 1280
    unguarded = pod()
    del unguarded.scheduler._mamba_block_aligned_split
    with pytest.raises(AssertionError, match="wrong state"):
        hits_of_branches(unguarded)


@pytest.mark.skipif(not IS_030, reason="later plugins inherit vLLM's look-up")
def test_the_same_look_up_in_a_release_that_was_not_read_is_routed_by_load(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.31.0")
    engine = Engine([("full", 64), ("mamba", 64)])
    assert engine.hello.problems == [
        "is routed by load: its cache has an unknown coordinator (AscendHybridKVCacheCoordinator)"
    ]


@only_310p
@pytest.mark.parametrize(
    ("flags", "setting", "value"),
    [
        ("--enable-sleep-mode", "model_config.enable_sleep_mode", True),
        ("-pp 2", "parallel_config.pipeline_parallel_size", 2),
        ("-dcp 2", "parallel_config.decode_context_parallel_size", 2),
        ("-pcp 2", "parallel_config.prefill_context_parallel_size", 2),
        ("-ep", "parallel_config.enable_expert_parallel", True),
    ],
)
def test_what_render_refuses_for_a_310p_the_plugin_refuses_too(tiny_model, flags, setting, value):
    from vllm_ascend._310p.worker.v2.model_runner import NPUModelRunner310V2

    assert list(ascend.refusals_of_310p(flags.split(), {}, ranks=1))
    config = checked_config(pod_args(tiny_model("gdn"))[0])
    NPUModelRunner310V2._validate_config(config)
    part, name = setting.split(".")
    setattr(getattr(config, part), name, value)
    with pytest.raises(NotImplementedError, match="310P"):
        NPUModelRunner310V2._validate_config(config)


@only_310p
def test_a_310p_refuses_a_connector_in_words_that_a_pod_knows(tiny_model):
    args, _ = pod_args(tiny_model("gdn"), SMALL)
    args.kv_transfer_config = KVTransferConfig(kv_connector="DecodeBenchConnector", kv_role="kv_both")
    with pytest.raises((ValueError, NotImplementedError)) as refusal:
        start_core(checked_config(args))
    assert refuses_connector(f"{refusal.typename}: {refusal.value}")
