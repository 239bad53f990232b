"""What the router knows of why a request's tokens will be computed. The pod counts them."""

from cluster.engine.render.renderer import Rendered
from cluster.gateway.fleet import Fleet
from cluster.gateway.job import Job
from cluster.index.schema import Card
from cluster.routing.reasons import CHANGING_SYSTEM, MERGED_REMINDERS, Outlook
from cluster.routing.seen import Seen
from cluster.store.names import shelves

MOST_PROMPTS = 64  # of one request: they travel in a header


class Outlooks:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._seen = fleet, Seen()

    def find(self, job: Job, card: Card, local_tokens: int, hit_tokens: int, best_tokens: int) -> list[Outlook]:
        prompts = job.prompts(card.recipe)
        if len(prompts) != 1:  # the hits given are sums over the prompts
            return [self._from_history(prompt, card, 0) for prompt in prompts[:MOST_PROMPTS]]
        outlook, rendering = self._from_history(prompts[0], card, hit_tokens), job.renderings[card.recipe]
        outlook.local, outlook.restored, outlook.elsewhere = local_tokens, hit_tokens, best_tokens
        changing = self._seen.changed_its_start(rendering.system)
        outlook.habit = CHANGING_SYSTEM if changing else MERGED_REMINDERS if rendering.merges_reminders else None
        outlook.habit_end = round(outlook.prompt_tokens * (1 - rendering.last_share))
        return [outlook]

    def remember(self, job: Job, card: Card) -> None:
        for prompt in job.prompts(card.recipe):
            self._seen.add(prompt.marks, job.renderings[card.recipe].system)

    def _from_history(self, prompt: Rendered, card: Card, start: int) -> Outlook:
        outlook = Outlook(prompt.tokens, seen=self._seen.tokens(prompt.marks, prompt.tokens))
        if card.layout and (holders := self._fleet.mirror.holders.get(card.layout)):
            keys, places = prompt.keys.get(card.layout.scheme, []), shelves(card.space, len(card.layout.groups))
            reaches = holders.reach_with_no_eviction(keys, prompt.tokens, start, self._fleet.stored_keys(), places)
            outlook.attention, outlook.once = reaches[0], reaches[-1]
        return outlook
