"""Every device's flags, through vLLM's own parser. test_other_release.py runs this on the other releases."""

from functools import cache

import pytest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster.config.devices import DEVICES, profile
from cluster.config.settings import Config
from cluster.config.vllm_args import cli_args


@cache
def parser():
    return cli_args.make_arg_parser(FlexibleArgumentParser())


def parse(device, flags):
    return parser().parse_args(profile(Config(model="m", device=device, vllm_flags=flags).groups[0]).flags)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("device", DEVICES)
def test_a_profiles_flags_pass_vllms_parser(device, ranks):
    args = parse(device, f"-tp {ranks}")
    assert args.tensor_parallel_size == ranks
    assert args.distributed_executor_backend == ("mp" if ranks > 1 and device != "cpu" else None)


def test_a_310p_gets_every_rule_and_keeps_the_operators_own_values():
    args = parse("310p", "-tp 2 --max-model-len 8192 -cc.cudagraph_num_of_warmups 2")
    assert (args.dtype, args.mamba_ssm_cache_dtype, args.max_model_len) == ("float16", "float16", 8192)
    assert (args.enable_prefix_caching, args.prefix_match_unit) == (True, None)
    graphs = args.compilation_config
    assert graphs.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert (graphs.cudagraph_capture_sizes, graphs.cudagraph_num_of_warmups) == ([1, 8], 2)
    assert parse("310p", "").max_model_len == 16384
