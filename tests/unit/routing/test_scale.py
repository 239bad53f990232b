import pytest

from cluster.routing.scale import pods_needed


@pytest.mark.parametrize(
    ("demands", "pods"),
    [([(0, 0.5)], 1), ([(0, 1.0)], 2), ([(7, 0.1)], 4), ([(0.2, 0.3), (0, 0.3)], 1), ([(3, 0), (0, 0.9)], 3)],
)
def test_queued_prefill_and_full_pods_both_ask_for_more(demands, pods):
    assert pods_needed(demands, queue_s=2) == pods


@pytest.mark.parametrize(("role", "pods"), [("prefill", 4), ("decode", 2), (None, 5)])
def test_each_role_scales_on_its_own_signal(role, pods):
    assert pods_needed([(7, 0.1), (0, 1.0)], queue_s=2, role=role) == pods
