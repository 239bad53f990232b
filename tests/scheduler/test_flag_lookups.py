"""What warmpod reads from the flags without vLLM is what vLLM's parser reads."""

import json
import re
import shlex

import pytest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster.config.flags import SECOND_NAMES, flag_json, flag_value, usual_name, without_flag
from cluster.config.vllm_args import new_parser
from tests.support.real import ROOT

SIZE, GRAPHS = ("--tensor-parallel-size", "-tp"), ("--compilation-config", "-cc")


def read_by_vllm(flags):
    parser = FlexibleArgumentParser()
    parser.add_argument(*SIZE)
    parser.add_argument(*GRAPHS, type=json.loads, default={})
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--seed")
    return vars(parser.parse_args(flags))


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--seed -1 -tp 2 --served-model-name a 'b c'",
        "--tensor_parallel-size=4 --seed 1",
        "--tensor_parallel_size 4 -tp=8",
        """--served-model-name a -cc '{"mode": 3, "sizes": [1, 2]}' --seed 1""",
        "-cc.mode=3 -cc.cudagraph_mode FULL -tp 2",
        "--compilation_config.pass_config.fuse true --compilation-config.pass_config.size=4",
        "-cc.custom_ops+ all,none --seed 1",
    ],
)
def test_a_flag_is_read_and_left_out_as_vllm_would(line):
    flags = shlex.split(line)
    theirs = read_by_vllm(flags)
    assert flag_value(flags, *SIZE) == theirs["tensor_parallel_size"]
    assert flag_json(flags, *GRAPHS) == theirs["compilation_config"]
    assert read_by_vllm(without_flag(flags, *GRAPHS)) == theirs | {"compilation_config": {}}


def test_no_whole_flag_is_taken_for_a_longer_one():
    for flag in new_parser()._option_string_actions:
        assert usual_name(flag) == SECOND_NAMES.get(flag, flag)


def test_each_abbreviation_of_a_flag_that_our_code_names_means_the_same_to_us():
    flags = set(new_parser()._option_string_actions)
    modules = [file.read_text() for file in ROOT.glob("cluster/**/*.py")]
    readers = "\n".join(text for text in modules if "cluster.config.flags import" in text)
    only_written = {"--disable-usage-stats", "--middleware", "--quantization-config"}
    for flag in flags.intersection(re.findall(r'"(-[a-z-]+)"', readers)) - only_written:
        for start in (flag[:end] for end in range(2, len(flag))):
            if [each for each in flags if each.startswith(start)] == [flag]:
                assert usual_name(start) == flag, "add it to LOOKED_UP"
