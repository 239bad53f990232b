"""The real schedulers of two data-parallel ranks, each with two tensor-parallel workers, in one pod's folder."""

from cluster.pool.peers import peer_key
from cluster.protocol.reports import PoolSettings
from tests.scheduler.test_peers import SLOT_BYTES, run_routed
from tests.scheduler.test_pool import HYBRID, PROMPT
from tests.support.scheduler import Engine, Index


def test_pods_with_other_blocks_or_units_do_not_share():
    pool = PoolSettings(host_bytes=100 * SLOT_BYTES, peer_host="127.0.0.1", peer_key=peer_key("secret"))
    shapes = [(64, 64), (64, 64), (128, 128), (64, 16)]
    engines = [Engine([("mamba", block), ("full", block)], unit, blocks=20, pool=pool) for block, unit in shapes]
    for engine in engines:
        engine.close()
    first, *others = (engine.hello.pool.peer_space for engine in engines)
    assert [space == first for space in others] == [True, False, False]


def test_each_rank_has_its_own_channel_and_host_memory_and_restores_from_the_other(tmp_path):
    host_bytes = 4 * 100 * SLOT_BYTES
    pool = PoolSettings(host_bytes=host_bytes, folder=str(tmp_path), peer_host="127.0.0.1", peer_key=peer_key("secret"))
    ranks = [Engine(HYBRID, blocks=200, pool=pool, ranks=2, data_parallel=(rank, 2)) for rank in range(2)]
    try:
        assert [(each.channel, each.hello.pool.host_bytes) for each in ranks] == [(n, host_bytes // 2) for n in (0, 1)]
        # The workers of all ranks start at once, so none may write where another's scheduler reads.
        assert len(list(tmp_path.rglob("rank-*"))) == len(list(tmp_path.rglob("slab-*"))) == 4
        index = Index(*ranks)
        assert run_routed(index, 1, PROMPT) == (0, 0)
        predicted, hit = run_routed(index, 0, PROMPT)
        assert predicted == hit > 0 and ranks[0].counts["peer_restores"] == 1 and not ranks[0].faults
    finally:
        for engine in ranks:
            engine.close()
