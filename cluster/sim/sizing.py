"""The smallest fleets, with roles and without, that meet a goal for the time between tokens."""

from dataclasses import dataclass, replace

from cluster.sim.policies import NAMED
from cluster.sim.results import Result
from cluster.sim.setup import Setup
from cluster.sim.study import Study, smallest_enough

POLICY = NAMED["warmpod"]


@dataclass(frozen=True)
class SizedFleet:
    setup: Setup
    result: Result


class FleetSearch:
    def __init__(self, study: Study, load: float) -> None:
        self._study = study
        self._load = load
        self._tried: dict[tuple[int, int], SizedFleet | None] = {}  # by the pods that only prefill, and that answer

    def smallest(self, roles: bool) -> SizedFleet | None:
        if roles:
            return self._smallest_with_roles()
        pods = smallest_enough(lambda pods: self._meets_goals(0, pods))
        return self._tried[0, pods] if pods else None

    def _smallest_with_roles(self) -> SizedFleet | None:
        """It grows both roles together, shrinks each, and then trades two pods of one role for one of the other."""
        each = smallest_enough(lambda pods: self._meets_goals(pods, pods))
        if each is None:
            return None
        decode = smallest_enough(lambda pods: self._meets_goals(each, pods), known=each)
        assert decode
        prefill = smallest_enough(lambda pods: self._meets_goals(pods, decode), known=each)
        assert prefill
        best = prefill, decode
        while smaller := self._one_pod_fewer(*best):
            best = smaller
        return self._tried[best]

    def _one_pod_fewer(self, prefill: int, decode: int) -> tuple[int, int] | None:
        near = (prefill - 1, decode), (prefill, decode - 1), (prefill + 1, decode - 2), (prefill - 2, decode + 1)
        return next((pods for pods in near if min(pods) > 0 and self._meets_goals(*pods)), None)

    def _meets_goals(self, prefill_pods: int, answering_pods: int) -> bool:
        pods = prefill_pods, answering_pods
        if pods not in self._tried:
            given = self._study.setup
            setup = replace(given, pods=sum(pods), prefill_pods=prefill_pods)
            self._tried[pods] = self._tuned(replace(setup, prefill_step_tokens=given.prefill_pods_step_tokens))
        return self._tried[pods] is not None

    def _tuned(self, setup: Setup) -> SizedFleet | None:
        """Bisects the step of the pods that answer: a late first token asks for a longer one, and a stall a shorter."""
        steps = [*self._shorter_steps(), setup.step_tokens]
        place = len(steps) - 1
        while steps:
            study = replace(self._study, setup=replace(setup, step_tokens=steps[place]))
            missed = study.missed_goal(POLICY, self._load)
            if missed is None:
                return SizedFleet(study.setup, study.measure(POLICY, self._load))
            steps = steps[:place] if missed == "tbt" else steps[place + 1 :]
            place = len(steps) // 2
        return None

    def _shorter_steps(self) -> range:
        """Each holds whole pages and a token for every slot. A chunk that outlasts the goal only stalls more often."""
        setup = self._study.setup
        goal_tokens = (self._study.goals.tbt_s - setup.step_s) * setup.prefill_tokens_per_s
        longest = min(setup.slots + max(goal_tokens, setup.page_tokens), setup.step_tokens - 1)
        return range(setup.slots + setup.page_tokens, int(longest) + 1, setup.page_tokens)


def better_fleet(plain: SizedFleet | None, split: SizedFleet | None) -> SizedFleet | None:
    """Roles must spare a pod, since a fleet without them is simpler and bears a change of traffic better."""
    if plain and split:
        return split if split.setup.pods < plain.setup.pods else plain
    return plain or split


def advise(plain: SizedFleet | None, split: SizedFleet | None) -> str:
    best = better_fleet(plain, split)
    if best is None:
        return "No fleet meets both goals, with roles or without."
    setup = best.setup
    other = plain if best is split else split
    others_need = f"needs {other.setup.pods}" if other else "cannot meet the goals"
    step = f"--max-num-batched-tokens {setup.step_tokens}"
    if best is plain:
        return f"Use no roles: run {_pods(setup.pods, 'pod')} with {step}, since a fleet with roles {others_need}."
    prefill = f"{_pods(setup.prefill_pods, 'prefill pod')} with --max-num-batched-tokens {setup.prefill_step_tokens}"
    decode = f"{_pods(setup.pods - setup.prefill_pods, 'decode pod')} with {step}"
    return f"Use roles: run {prefill} and {decode}, since a fleet without roles {others_need}."


def _pods(count: int, kind: str) -> str:
    return f"{count} {kind}" if count == 1 else f"{count} {kind}s"
