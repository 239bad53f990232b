import json
import subprocess
from pathlib import Path

import pytest

from cluster.cli.simulating.estimates import EstimatedPod
from cluster.errors import WarmpodError
from cluster.sim.request import Request, Trace
from tests.support.published import DENSE, GATED_DELTA_NET_MOE, MAMBA2, MLA, WINDOW, model_folder
from tests.support.real import WARMPOD


def figures(folder, gpu="h200", flags=""):
    return EstimatedPod(folder, gpu, flags.split()).as_json()["estimates"]


def trace_of(unit_tokens, prompt_tokens):
    return Trace(unit_tokens, [[Request(0, prompt_tokens, 1, [])]], timed=True)


def test_a_dense_models_figures_follow_from_its_size_and_the_gpus(tmp_path):
    """Llama 3.1 8B has 8.03B parameters, 6.98B of them in its layers, and 128 KiB of cache for each token."""
    found = figures(model_folder(tmp_path, DENSE), "H100")
    assert found["weight_bytes"] == pytest.approx(2 * 8.03e9, rel=0.001)
    assert (found["block_tokens"], found["page_bytes"]) == (16, 16 << 17)
    assert found["pages"] == pytest.approx(((0.92 * 80 - 4) * 2**30 - 2 * 8.03e9) / (16 << 17), rel=0.001)
    assert found["prefill_tokens_per_s"] == pytest.approx(0.5 * 989e12 / (2 * 6.98e9), rel=0.001)
    assert found["doubling_tokens"] == pytest.approx(2 * 6.98e9 / (32 * 4 * 4096), rel=0.001)
    assert found["step_s"] == pytest.approx(0.002 + 2 * 7.5e9 / (0.8 * 3350e9), rel=0.001)


def test_each_kind_of_parallelism_spreads_the_weights(tmp_path):
    folder = model_folder(tmp_path, GATED_DELTA_NET_MOE)
    one, tensor, pipeline, data = (figures(folder, flags=flags) for flags in ("", "-tp 2", "-pp 2", "-dp 2"))
    assert [each["gpus_per_pod"] for each in (one, tensor, pipeline, data)] == [1, 2, 2, 1]
    assert tensor["pages"] == pipeline["pages"] > 2 * one["pages"] > data["pages"] > one["pages"]
    assert tensor["step_s"] < pipeline["step_s"] == one["step_s"]
    assert EstimatedPod(folder, "h200", ["-dp", "4", "-tp", "2"]).gpus_for(5) == 16


def test_quantized_weights_are_counted_by_their_bits(tmp_path):
    assert figures(model_folder(tmp_path, MLA), flags="-tp 8")["weight_bytes"] == pytest.approx(671e9, rel=0.01)
    assert figures(model_folder(tmp_path, WINDOW))["weight_bytes"] == pytest.approx(13.8e9, rel=0.05)
    plain = figures(folder := model_folder(tmp_path, DENSE))
    own_file = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    Path(folder, "hf_quant_config.json").write_text(json.dumps(own_file))
    assert figures(folder)["page_bytes"] == plain["page_bytes"] / 2
    assert figures(folder)["weight_bytes"] == pytest.approx(plain["weight_bytes"] - 6.98e9, rel=0.001)


@pytest.mark.parametrize("unit_tokens", [16, 64, 512])
@pytest.mark.parametrize("name", [DENSE, GATED_DELTA_NET_MOE, MAMBA2, WINDOW])
def test_a_replays_pages_fit_the_trace_and_hold_the_same_bytes(tmp_path, name, unit_tokens):
    pod = EstimatedPod(model_folder(tmp_path, name), "b200", [])
    found = pod.as_json()["estimates"]
    setup = pod.setup(trace_of(unit_tokens, 100_000), {})
    assert setup.page_tokens % unit_tokens == 0 and bool(setup.mamba_groups) == (name != DENSE)
    assert setup.pages * setup.page_mib * 2**20 == pytest.approx(found["pages"] * found["page_bytes"], rel=0.003)


def test_a_figure_that_is_given_replaces_its_estimate(tmp_path):
    pod = EstimatedPod(model_folder(tmp_path, DENSE), "h100", [])
    setup = pod.setup(trace_of(16, 1000), {"step_s": 0.5, "page_tokens": 128})
    assert (setup.step_s, setup.page_tokens, setup.page_mib) == (0.5, 128, 16)
    assert pod.setup(trace_of(16, 1000), {}).page_tokens == 16
    with pytest.raises(WarmpodError, match="900,001 tokens does not fit"):
        pod.setup(trace_of(16, 900_000), {})


@pytest.mark.parametrize(
    ("name", "changes", "gpu", "flags", "message"),
    [
        (MLA, {}, "h200", "", "Add `-- --tensor-parallel-size 8`"),
        (MLA, {}, "h100", "-tp 8", "--tensor-parallel-size 8 --pipeline-parallel-size 2"),
        (DENSE, {}, "h1000", "", "There are: .*h100"),
        (DENSE, {}, "h100", "-tp 3", "does not fit the model's 32 heads"),
        (DENSE, {}, "h100", "-tp x", "--tensor-parallel-size: "),
        (DENSE, {}, "h100", "--gpu-memory-utilization 0.01", "leaves no memory"),
        (DENSE, {}, "h100", "--kv-cache-dtype nvfp4", "no estimate for --kv-cache-dtype"),
        (DENSE, {"model_type": "new"}, "h100", "", "model_type new, for which there is no estimate"),
        (DENSE, {"hidden_size": None}, "h100", "", "has no hidden_size"),
        (DENSE, {"hidden_size": "big"}, "h100", "", "whole number .* hidden_size"),
        (DENSE, {"layer_types": ["new"]}, "h100", "", "must list its layers"),
        (DENSE, {"quantization_config": {"quant_method": "new"}}, "h100", "", "how many bits"),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_the_cause(tmp_path, name, changes, gpu, flags, message):
    with pytest.raises(WarmpodError, match=message):
        figures(model_folder(tmp_path, name, **changes), gpu, flags)


def test_size_says_how_many_gpus_and_that_its_figures_are_estimates(tmp_path):
    lines = (
        {"timestamp": 0, "input_length": 20_480, "output_length": 9, "hash_ids": [number] * 40} for number in range(200)
    )
    (tmp_path / "trace").write_text("\n".join(json.dumps(line | {"timestamp": at}) for at, line in enumerate(lines)))
    command = [WARMPOD, "simulate", tmp_path / "trace", "--model", model_folder(tmp_path, DENSE), "--size", "--json"]
    runs = [
        subprocess.run([*command, "--rate", "5", "--gpu", gpu, "--", "-tp", "2"], capture_output=True, text=True)
        for gpu in ("h100", "l40s")
    ]
    fast, slow = (json.loads(run.stdout)[0] for run in runs)
    assert (fast["pods"], fast["gpus"]) == (2, 4)  # a prompt takes a pod 0.4 s
    assert slow["gpus"] == 2 * slow["pods"] > 8
    assert "Estimates for a pod of 2 x h100" in runs[0].stderr
