"""Which releases run, and what a pod tries after a start that failed."""

import pytest
from msgspec.structs import replace

from cluster.config.settings import Config
from cluster.config.vllm_releases import check_release
from cluster.errors import WarmpodError
from cluster.launch.serve_file import serve_config
from cluster.pod.spec import PodSpec
from cluster.pod.supervisor.cause import find_cause
from cluster.pod.supervisor.fallback import plainer_spec
from cluster.protocol.reports import PoolSettings
from tests.support.fake import info

SPEC = PodSpec(info=info("pod"), cluster="", flags=[], redis_url="", secret="", pool=PoolSettings(host_bytes=1))
CORE = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
ECHO = """\
Traceback (most recent call last):
  File "/lib/cluster/engine/steering.py", line 1, in step
vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause.
"""


def next_try(error, files=(), spec=SPEC, broken=""):
    frames = [f'  File "/lib/{file}.py", line 1, in call\n    call()' for file in files]
    lines = "\n".join(["Traceback (most recent call last):", *frames, error]).splitlines()
    log = "".join(f"{CORE}{line}\n" for line in lines) + ECHO
    return plainer_spec(spec, find_cause(log, 1), broken)


@pytest.mark.parametrize(
    "version", ["0.30.0", "0.30.0+empty", "0.30.0rc2", "0.32.0+cpu", "0.33.1.post1", "0.36.1.dev12+g1a2b3c.rocm700"]
)
def test_a_tested_release_passes_with_any_suffix(version):
    assert check_release(version, allow_untested=False) is None


@pytest.mark.parametrize("version", ["0.29.9", "0.3.0", "0.37.0.dev1", "0.300.0", "1.32.0", "dev"])
def test_another_release_is_refused_unless_the_operator_allows_it(version):
    with pytest.raises(WarmpodError, match=rf"vLLM {version} is outside .* 0\.30 to 0\.36\. .*allow_untested_vllm"):
        check_release(version, allow_untested=False)
    assert version in check_release(version, allow_untested=True)


def test_the_permission_reaches_a_fleets_pods_and_changes_nothing_else():
    def arguments(**settings):
        config = Config(model="m", device="cuda", redis="redis://index", **settings)
        return [application["args"] for application in serve_config(config)["applications"]]

    routers, pods = arguments()
    assert "allow_untested_vllm" not in pods
    assert arguments(allow_untested_vllm=True) == [routers, pods | {"allow_untested_vllm": True}]


@pytest.mark.parametrize(
    "error",
    [
        "AssertionError: Encoder-decoder models are not currently supported with KV connectors",
        "AssertionError: Hybrid models do not support recompute mode kv load failure policy now.",
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
        "  Value error, KV connector PoolConnector is incompatible with PYTORCH_CUDA_ALLOC_CONF=expandable_segments",
    ],
)
def test_a_pod_starts_without_the_pool_that_vllm_refuses(error):
    plainer = next_try(error)
    assert (plainer.pool, plainer.fine_unit) == (None, True)
    assert "which vLLM refused" in plainer.info.notes[0]
    assert next_try(error, spec=plainer) is None


def test_a_pod_starts_without_the_match_unit_that_vllm_refuses():
    error = "ValueError: Invalid prefix_match_unit=16; prefix-cacheable KV cache group block sizes must be divisible"
    assert next_try(error) == replace(SPEC, fine_unit=False)


@pytest.mark.parametrize(
    "error",
    [
        "OSError: /models/connector-7b does not appear to have a file named config.json",
        "KeyError: 'model.connector.modality_projection.weight'",
        "aiohttp.client_exceptions.ClientConnectorError: Cannot connect to host",
        "MemoryError: PoolConnector cannot allocate its host memory",
        "ValueError: bad value 'Encoder-decoder models are not currently supported with KV connectors'",
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
        "  Value error, too long [input_value={'prefix_match_unit': 16, 'kv_connector': 'PoolConnector'}]",
    ],
)
def test_an_error_that_only_mentions_a_connector_or_the_match_unit_stops_the_pod(error):
    assert next_try(error, ["cluster/engine/connector/pool_connector"]) is None


FAILED_CHECK = "cluster.errors.WarmpodError: in its self-test, a short prompt waited for a long one"


@pytest.mark.parametrize("error", ["TypeError: changed", FAILED_CHECK])
def test_a_pod_starts_once_more_without_a_broken_pool(error):
    plainer = next_try(error, broken="pool")
    assert (plainer.pool, plainer.has_hook) == (None, True)
    assert plainer.info.problems == (f"has no pooled cache: {error.split('WarmpodError: ')[-1]} (`pool` is off)",)
    assert next_try(error, spec=plainer, broken="pool") is None


def test_a_pod_starts_once_more_without_a_hook_that_fails_a_check():
    plainer = next_try(FAILED_CHECK, broken="hook")
    assert (plainer.pool, plainer.has_hook) == (None, False)
    [problem] = plainer.info.problems
    assert problem.startswith("is routed by load") and problem.endswith("for a long one (`hook` is off)")
    assert next_try(FAILED_CHECK, spec=plainer, broken="hook") is None


def test_a_crash_under_the_hook_costs_the_hook_only_if_it_also_happens_without_the_pool():
    without_pool = next_try("TypeError: changed", broken="hook")
    assert (without_pool.pool, without_pool.has_hook) == (None, True)
    without_hook = next_try("TypeError: changed", spec=without_pool, broken="hook")
    assert not without_hook.has_hook and len(without_hook.info.problems) == 1
    assert next_try("TypeError: changed", spec=without_hook, broken="hook") is None


def test_no_switch_is_blamed_for_a_model_that_does_not_load_or_for_lack_of_memory():
    assert next_try("RuntimeError: no kernel") is None
    assert next_try("torch.OutOfMemoryError: CUDA out of memory.", broken="pool") is None
    assert plainer_spec(SPEC, find_cause(ECHO, 1), "pool") is None
    assert plainer_spec(SPEC, find_cause(ECHO, -9), "hook") is None
