import pytest

from tests.support import placed
from tests.support.checks import Hybrid
from tests.support.real import TAMPERING, real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    flags = ["--num-gpu-blocks-override", "90", "--max-model-len", "8192", *TAMPERING, *placed.FLAGS]
    with real_cluster(tmp_path_factory.mktemp("mamba2"), tiny_model("mamba2"), flags, pods=2) as client:
        yield client


class TestMamba2(Hybrid, placed.Placed):
    pass
