import pytest

from cluster.admin.mixed_weights import mixed_weights
from cluster.admin.shortages import Shortage
from cluster.protocol.pod_info import Weights
from tests.support.fake import eventually, info, status

OLD, NEW = Weights("0ld"), Weights("n3w")


async def test_status_names_the_pods_on_each_side_of_a_mix(fleet):
    for pod, weights in {"a": OLD, "b": OLD, "c": NEW}.items():
        await fleet.add_pod(pod, weights=weights)
    http = await fleet.add_router()

    async def degraded():
        answer = await status(http)
        return answer["state"] == "degraded" and len(answer["pods"]) == 3 and answer

    answer = await eventually(degraded)
    assert "0ld on a, b; n3w on c." in answer["problems"][0] and "warmpod drain" in answer["problems"][0]
    assert [pod["weights"] for pod in answer["pods"]] == ["0ld", "0ld", "n3w"]


@pytest.mark.parametrize(
    ("other", "is_mix"),
    [
        ({"weights": NEW}, True),
        ({"weights": NEW, "group": "other", "launch": "its own"}, True),
        ({"weights": OLD, "group": "other", "launch": "its own", "device": "910b"}, False),
        ({"weights": NEW, "launch": "a rollout"}, False),
        ({"weights": NEW, "group": "other", "model": "another build under the same name"}, False),
        ({"weights": Weights("n3w", load_format="pt"), "group": "other"}, False),
        ({"weights": NEW, "state": "draining"}, False),
        ({"weights": None}, False),
    ],
)
def test_only_an_unplanned_difference_is_a_mix(other, is_mix):
    assert bool(mixed_weights([info("a", weights=OLD), info("b", **other)], [])) == is_mix


@pytest.mark.parametrize("planned", [True, False])
def test_a_mix_waits_for_a_planned_change_to_end(planned):
    pods = [info("a", weights=OLD), info("b", weights=NEW)]
    assert bool(mixed_weights(pods, [Shortage("2 of 3 pods are ready.", planned)])) != planned
