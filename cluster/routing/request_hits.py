"""Each pod's hit for a whole request, and the peers to restore it from."""

from collections import defaultdict
from random import Random

from cluster.prefix.holders import Holders
from cluster.protocol.pod_info import PodInfo
from cluster.routing.cost import Match, Matches
from cluster.routing.expect import Keyed
from cluster.routing.fleet_view import FleetView
from cluster.routing.matching import LayoutView, RestoreOptions, match_prompt, match_restores
from cluster.routing.request import HashedPrompt, RoutedRequest
from cluster.routing.sources import Copies, choose_sources, find_copies


class RequestHits:
    """One request against some pods. The pods in `no_sources` are not restored from."""

    def __init__(
        self, request: RoutedRequest, infos: list[PodInfo], fleet: FleetView, no_sources: set[str], placing: bool
    ) -> None:
        self._request = request
        self._fleet = fleet
        self._no_sources = no_sources
        self._placing = placing
        self._views: dict[str, LayoutView] = {}  # by pod
        self._matches: defaultdict[str, list[tuple[Keyed, Matches]]] = defaultdict(list)  # by pod, for each prompt
        for render_settings in request.renderings:
            predicted = [info for info in infos if info.render_settings == render_settings and fleet.predicts(info)]
            for holders in fleet.holders.values():
                view = self._view(holders, [info for info in predicted if info.id in holders.bit_of])
                self._views |= dict.fromkeys(view.pods, view)
                if view.pods and not request.skip_reading:
                    self._match(view, request.prompts(render_settings))

    @property
    def any_matched(self) -> bool:
        return any(self._matches.values())

    @property
    def best_tokens(self) -> int:
        """The longest hit of any of the pods, however slow its restore."""
        return max((self.of(pod).with_peers.hit_tokens for pod in self._matches), default=0)

    def of(self, pod: str) -> Matches:
        """Summed over the request's prompts."""
        by_prompt = self._matches.get(pod, ())
        if len(by_prompt) == 1:
            [(_, matches)] = by_prompt
            return matches
        alone = sum((matches.alone for _, matches in by_prompt), Match())
        with_peers = sum((matches.with_peers for _, matches in by_prompt), Match())
        return Matches(alone, with_peers)

    def name_sources(self, pod: str, rng: Random) -> tuple[list[str], Match]:
        """The peers that the pod should read, and its match with those alone."""
        view = self._views[pod]
        prompts = self._matches[pod]
        sources = choose_sources(view, pod, [(prompt, matches.with_peers) for prompt, matches in prompts], rng)
        tiers = view.tiers[pod]._replace(peers=view.holders.mask_of(sources))
        match = Match()
        for prompt, matches in prompts:
            match += match_restores(view, tiers, prompt, {pod: matches.alone.local_tokens})[pod].with_peers
        return sources, match

    def copies(self, info: PodInfo, hit_tokens: int) -> Copies:
        """A request has one hot part, so one with several prompts names none."""
        view = self._views.get(info.id)
        prompts = self._request.prompts(info.render_settings)
        tiers = view.tiers.get(info.id) if view else None
        if not (view and tiers and tiers.peers and len(prompts) == 1):
            return Copies(0, [])
        keys = prompts[0].keys.get(view.holders.layout.scheme, [])
        return find_copies(view.holders, keys, hit_tokens, info.id, tiers.peers)

    def _view(self, holders: Holders, infos: list[PodInfo]) -> LayoutView:
        fleet = self._fleet
        scheme = holders.layout.scheme
        no_sources = holders.mask_of(self._no_sources)
        view = LayoutView(holders, [info.id for info in infos], fleet.stored_keys, self._placing)
        for info in infos:
            if sent := fleet.unannounced.on_pod(info.id):
                view.sent[info.id] = [(prompt.keys.get(scheme, []), prompt.tokens) for prompt in sent]
            if info.pool:
                peers = fleet.peers(holders, info) & ~no_sources
                view.tiers[info.id] = RestoreOptions(info.pool.partial_hits, fleet.namespaces(info), peers)
        return view

    def _match(self, view: LayoutView, prompts: list[HashedPrompt]) -> None:
        for prompt in prompts:
            if prompt.reads_cache:
                keyed = prompt.keys.get(view.holders.layout.scheme, []), prompt.tokens
                for pod, matches in match_prompt(view, *keyed).items():
                    self._matches[pod].append((keyed, matches))
