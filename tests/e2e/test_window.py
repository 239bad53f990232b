import pytest

from tests.support import placed
from tests.support.checks import Exactness
from tests.support.real import real_cluster

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    flags = ["--num-gpu-blocks-override", "130", "--max-model-len", "2816", *placed.FLAGS]
    with real_cluster(tmp_path_factory.mktemp("window"), tiny_model("window"), flags, pods=2) as client:
        yield client


class TestWindow(Exactness, placed.Placed):
    pass
