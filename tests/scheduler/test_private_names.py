"""The list of private names against the installed vLLM. test_other_release.py runs this on the other releases."""

import pytest
import vllm

from cluster.config.patching import replace_name
from cluster.config.vllm_releases import release_of
from tests.support.private_names import PRIVATE_NAMES, exists


def test_this_release_has_each_name_that_is_listed_for_it_and_no_other():
    release = release_of(vllm.__version__)
    assert [name for name in PRIVATE_NAMES if exists(name) != (release in name.releases)] == []


def test_a_patch_of_a_name_that_is_gone_raises():
    with pytest.raises(AttributeError, match="_free_blocks"):
        replace_name(object(), "_free_blocks", print)
