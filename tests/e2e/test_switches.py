"""Real pods: the self-test, and what a pod does when vLLM is not as it was."""

import asyncio
from array import array

import pytest
import transformers
from msgspec import msgpack
from redis import Redis

from cluster.errors import WarmpodError
from cluster.index.counters import Counters
from cluster.index.schema import Names, Progress, Update
from cluster.protocol.pod_api import FAILED_HEADER
from tests.support.fake import eventually
from tests.support.pod import CLUSTER, lone_pod
from tests.support.prompts import tokens
from tests.support.real import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPT = tokens(840, 0)
# A fault that is put into one of vLLM's modules, as it is imported.
FAULT = """
def spoil(module):
{body}
sys.meta_path.insert(0, AfterImport({module!r}, spoil))
"""


@pytest.fixture
def start(tmp_path, tiny_model, redis_server):
    return lambda kind="gdn", **options: lone_pod(tmp_path, tiny_model(kind), redis_server.url, **options)


def switches_off(pod):
    return {name for name in ("hook", "pool") if any(f"(`{name}` is off)" in problem for problem in pod.info.problems)}


async def serves_and_keeps_tenants_apart(pod):
    assert await pod.cached_tokens(PROMPT, tenant="a") == 0
    assert await pod.cached_tokens(PROMPT, tenant="a") >= 768
    assert await pod.cached_tokens(PROMPT, tenant="b") == 0
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "n": 2}
    chats = [pod.post("/v1/chat/completions", **chat, stream=stream) for stream in (False, True) * 3]
    assert [reply.status_code for reply in await asyncio.gather(*chats)] == [200] * 6


async def test_the_self_test_leaves_no_trace(start, tmp_path, redis_server):
    store, redis, names = tmp_path / "store", Redis.from_url(redis_server.url), Names(CLUSTER)
    async with start(store=str(store)) as pod:
        assert (pod.info.problems, pod.starts) == ((), 1)
        assert "The self-test took" in pod.process.log_path.read_text()
        snapshot = msgpack.decode(await eventually(lambda: redis.get(names.snapshot(pod.info.id))), type=Update)
        load = snapshot.engine
        assert not any(change.added for change in snapshot.changes) and not snapshot.announced
        assert (load.host_bytes, load.cached_share, load.prefill_tokens_per_s, load.decode_step_s) == (0, 0, None, None)
        assert msgpack.decode(redis.hget(names.progress, pod.info.id), type=Progress).counters == Counters()
        assert not redis.exists(names.recent, names.store_inbox)
        assert not [file for file in store.rglob("*") if file.is_file()]

        async def vllms_prompt_tokens():
            lines = (await pod.http.get("/metrics")).text.splitlines()
            return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:prompt_tokens_total"))

        assert await vllms_prompt_tokens() == 0
        assert [await pod.cached_tokens(PROMPT) for _ in range(2)] == [0, 832]
        assert await vllms_prompt_tokens() == 2 * len(PROMPT)
        await eventually(lambda: any(file.is_file() for file in store.rglob("*")))


SMALL = ["--max-model-len", "48", "--max-num-seqs", "1", "--num-gpu-blocks-override", "3", "--disable-log-stats"]
POOLING = ["--runner", "pooling", "--convert", "embed", "--block-size", "32", "--pooler-config.task"]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("window", [], id="window"),
        pytest.param("attention", SMALL, id="tiny context"),
        pytest.param("attention", [*POOLING, "embed"], id="embed"),
        pytest.param("attention", [*POOLING, "token_embed"], id="token_embed"),
    ],
)
async def test_other_kinds_of_pod_pass_the_self_test_with_both_switches_on(start, kind, flags):
    async with start(kind, flags=flags) as pod:
        assert (pod.info.problems, pod.starts) == ((), 1)
        assert not [note for note in pod.info.notes if "self-test" in note]


async def test_an_encoder_with_no_cache_passes_the_self_test(tmp_path, tiny_model, redis_server):
    folder, tokenizer = tmp_path / "encoder", transformers.AutoTokenizer.from_pretrained(tiny_model("attention"))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    async with lone_pod(tmp_path, str(folder), redis_server.url) as pod:
        assert (pod.info.problems, pod.starts) == ((), 1)
        assert not [note for note in pod.info.notes if "self-test" in note]
        assert (await pod.post("/v1/embeddings", input="Hello")).status_code == 200


async def test_a_pod_whose_hook_cannot_be_built_serves_without_it(start):
    # By then vLLM's own modules have imported the name.
    prelude = FAULT.format(module="cluster.engine.inspect", body="    del module.kv_cache_utils.get_group_id")
    async with start(prelude=prelude, stored_responses=4) as pod:
        assert (switches_off(pod), pod.info.pool, pod.info.layout) == ({"hook"}, None, None)
        assert "get_group_id" in pod.info.problems[0]
        await serves_and_keeps_tenants_apart(pod)
        resumed = {"hints": {"answered_tokens": 1}, "ids": array("I", [7]).tobytes()}
        assert FAILED_HEADER in (await pod.post("/v1/completions", **resumed, prompt="a", stream=True)).headers


async def test_a_pod_refuses_to_start_without_a_name_that_no_switch_covers(start):
    """The class has lost the method, while vLLM's own calls still work."""
    body = """
    validate = module.BackgroundResources.validate_alive
    del module.BackgroundResources.validate_alive
    def look_up(resources, name):
        return validate.__get__(resources) if name == "validate_alive" else object.__getattribute__(resources, name)
    module.BackgroundResources.__getattr__ = look_up
    """
    prelude = FAULT.format(module="vllm.v1.engine.core_client", body=body)
    with pytest.raises(WarmpodError, match=r"did not start: .*validate_alive"):
        async with start(prelude=prelude):
            pass


async def test_a_pod_whose_engine_drops_the_salt_does_not_serve(start):
    body = """
    build = module.Request.__init__
    module.Request.__init__ = lambda *args, cache_salt=None, **options: build(*args, **options)
    """
    with pytest.raises(WarmpodError, match=r"did not start: in its self-test, .* that another tenant had cached"):
        async with start(prelude=FAULT.format(module="vllm.v1.request", body=body)):
            pass


async def test_a_hook_that_is_there_but_does_nothing_is_turned_off(start):
    """vLLM keeps each name, and goes round what warmpod puts there."""
    body = """
    def keep_own(instance, name, value):
        if name not in ("_reserve_prefill_lookahead", "_tokenize_singleton_prompt_async"):
            object.__setattr__(instance, name, value)
    getattr(module, "Scheduler", getattr(module, "BaseRenderer", None)).__setattr__ = keep_own
    """
    modules = ("vllm.v1.core.sched.scheduler", "vllm.renderers.base")
    async with start(prelude="".join(FAULT.format(module=module, body=body) for module in modules)) as pod:
        assert (switches_off(pod), pod.starts) == ({"hook"}, 2)
        assert not (pod.info.layout or pod.info.pool or pod.info.tokenizer)
        await serves_and_keeps_tenants_apart(pod)


async def test_a_pod_starts_again_without_the_pool_that_crashed_its_engine(start):
    body = """
    module.KVConnectorBase_V1._get_connector_metadata = lambda connector: "of another type"
    """
    module = "vllm.distributed.kv_transfer.kv_connector.v1.base"
    async with start(prelude=FAULT.format(module=module, body=body)) as pod:
        assert (switches_off(pod), pod.starts) == ({"pool"}, 2)
        assert "AttributeError" in pod.info.problems[0]
        await serves_and_keeps_tenants_apart(pod)


async def test_an_untested_release_is_refused_unless_it_is_allowed(start):
    """It is the Python of 0.30 under an older number."""
    older = f"sys.path.insert(0, {str(ROOT / '.tools' / 'vllm-0.30')!r})"
    older += FAULT.format(module="vllm", body="    module.__version__ = '0.29.0'")
    with pytest.raises(WarmpodError, match=r"did not start: vLLM 0\.29\.0 is outside .* `allow_untested_vllm: true`"):
        async with start(prelude=older):
            pass
    async with start(prelude=older, allow_untested_vllm=True) as pod:
        assert any("vLLM 0.29.0 is outside" in note for note in pod.info.notes)
        assert (pod.info.problems, bool(pod.info.pool)) == ((), True)
        await serves_and_keeps_tenants_apart(pod)


async def test_a_pod_starts_again_without_a_connector_that_vllm_refuses(start):
    prelude = "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"
    async with start(prelude=prelude) as pod:
        assert (pod.info.pool, pod.info.problems, pod.starts) == (None, (), 2)
        assert any("which vLLM refused" in note for note in pod.info.notes)
