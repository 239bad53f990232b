"""Real pods whose restores are wrong."""

import pytest

from tests.support.pod import lone_pod
from tests.support.prompts import tokens

pytestmark = [pytest.mark.engine, pytest.mark.long]

SWAP_PAGES = """
def swap_pages(module):
    restore = module.Pages.restore

    def restore_swapped(pages, copies, fence):
        (first, first_offset), (second, second_offset), *rest = copies
        restore(pages, [(first, second_offset), (second, first_offset), *rest], fence)

    module.Pages.restore = restore_swapped
sys.meta_path.insert(0, AfterImport("cluster.pool.pages", swap_pages))
"""


@pytest.mark.parametrize("kind", ["gdn", "attention"])
async def test_a_pod_whose_restore_swaps_two_pages_serves_without_the_pool(kind, tmp_path, tiny_model, redis_server):
    async with lone_pod(tmp_path, tiny_model(kind), redis_server.url, prelude=SWAP_PAGES) as pod:
        [problem] = pod.info.problems
        assert "restores changed the model's output" in problem and "(`pool` is off)" in problem
        assert (pod.info.pool, pod.starts) == (None, 2)
        assert await pod.cached_tokens(tokens(840, 0)) == 0
        assert await pod.cached_tokens(tokens(840, 0)) >= 768
