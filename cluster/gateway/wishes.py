"""What the router asks of a pod's scheduler for one request: the checkpoints to make, keep and let go."""

from cluster.engine.messages import Hints, Wishes
from cluster.gateway.fleet import Fleet
from cluster.gateway.job import Job
from cluster.index.mirror import Pod
from cluster.index.schema import Card
from cluster.routing.cost import Speed
from cluster.routing.placement import BRANCH, Anchor, place
from cluster.routing.spent import Spent
from cluster.store.names import shelves

FULL_SHARE = 0.9  # of a device's blocks in use: from here on, a checkpoint displaces something


class Wisher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._spent = fleet, Spent()

    def find(self, job: Job, pod: Pod, speed: Speed, hints: Hints) -> Wishes:
        config, card, layout = self._fleet.config, pod.card, pod.card.layout
        wishes = Wishes(placing=config.placement, short_first=config.short_first, tenant=job.tenant)
        prompts = job.prompts(card.recipe)
        if len(prompts) != 1 or not layout or not self._fleet.predicts(card):
            return wishes
        [outlook], hit_tokens = hints.outlooks, hints.predicted_tokens
        wishes.hit_tokens = hit_tokens
        if config.placement:
            anchors = [Anchor(max(outlook.seen, outlook.attention), BRANCH), *job.renderings[card.recipe].anchors]
            step_tokens, full = speed.step_s * speed.prefill_tokens_per_s, pod.latest.engine.cached_share >= FULL_SHARE
            wishes.checkpoints = place(layout, outlook.prompt_tokens, hit_tokens, anchors, step_tokens, full)
            kinds, holders = [group.kind for group in layout.groups], self._fleet.mirror.holders.get(layout)
            if holders and "mamba" in kinds:
                places, keys = shelves(card.space, len(kinds)), prompts[0].keys.get(layout.scheme, [])
                held = holders.anywhere(kinds.index("mamba"), self._fleet.stored_keys(), places)
                wishes.spent = self._spent.find(layout, keys, hit_tokens, wishes.checkpoints, held)
        return wishes

    def remember(self, job: Job, card: Card, wishes: Wishes) -> None:
        if card.layout and wishes.placing and len(prompts := job.prompts(card.recipe)) == 1:
            keys = prompts[0].keys.get(card.layout.scheme, [])
            self._spent.note(card.layout, keys, wishes.hit_tokens, wishes.checkpoints)
