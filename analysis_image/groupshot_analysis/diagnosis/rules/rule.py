"""What a rule is given, and what it returns."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from groupshot_analysis.diagnosis.contrast import Contrast, excess, find_late, kernels_are_steadily_longer
from groupshot_analysis.diagnosis.hardware import HardwareSuspects
from groupshot_analysis.diagnosis.mesh.layout import infer_layout
from groupshot_analysis.diagnosis.mesh.pairing import Pairing
from groupshot_analysis.diagnosis.rank_data import RankData
from groupshot_analysis.diagnosis.replay.lanes import common_lanes
from groupshot_analysis.diagnosis.replay.unrecorded import find_unrecorded_waits
from groupshot_analysis.diagnosis.replay.what_ifs import JobReplay, RankExcess
from groupshot_analysis.summary import PHASES, CallTime, GpuIdle, History, StepProfile
from groupshot_analysis.units import duration
from groupshot_core.formats.findings import Code, Finding

MIN_LOSS = 0.1  # of step time: less is not worth anyone's attention, and is within the noise of shared cores
MIN_LOSS_ON_GPUS = 0.04
MIN_JOB_LOSS = 0.15  # for advice to a whole job, which always loses a little to each of these


class JobEvidence:
    def __init__(
        self,
        ranks: list[RankData],
        pairings: list[Pairing],
        hangs: list[Finding],
        world_size: int,
        transfers: Sequence[Pairing] = (),
    ) -> None:
        self.ranks, self.hangs, self.world_size = ranks, hangs, world_size
        # If a member is absent, what looks like transfer may be a wait for that member.
        self.whole_pairings = [
            each
            for each in pairings
            if len(each.members) == (each.group_size or world_size) or len(ranks) == world_size
        ]
        self.is_on_gpus = all(data.summary.gpu for data in ranks)
        self.min_loss = MIN_LOSS_ON_GPUS if self.is_on_gpus else MIN_LOSS
        self.layout = infer_layout(ranks, pairings, list(transfers))
        self.replay, self.unrecorded_ns = None, {}
        if len(ranks) > 1 and (pairings or transfers) and (lanes := common_lanes(ranks)):
            unrecorded = find_unrecorded_waits(lanes, self.layout.alike)
            self.unrecorded_ns = unrecorded.mean_by_rank_ns(lanes)
            if len(ranks) == world_size:
                self.replay = JobReplay(lanes, self.layout, [*pairings, *transfers], unrecorded)
        self.late: dict[int, Contrast] = find_late(
            ranks, pairings, self.min_loss, self.layout, self.unrecorded_ns
        )

    @cached_property
    def steadily_late(self) -> dict[int, RankExcess]:
        """The ranks that are later than their replicas by more than their steps vary."""
        return {rank: self.excess_of(rank) for rank, late in self.late.items() if _is_steady(late)}

    def excess_of(self, rank: int, share: float = 1) -> RankExcess:
        """Returns how late the rank is, but no more than this share of a step."""
        late = self.late[rank]
        time_ns = min(late.late_ns, share * late.own.profile.step_ns)
        return RankExcess(time_ns, [peer.summary.rank for peer in late.peers])

    @cached_property
    def hardware(self) -> HardwareSuspects:
        digests = [data.summary.digest for data in self.ranks if data.summary.digest]
        return HardwareSuspects(digests, {data.rank: data.node for data in self.ranks})

    @cached_property
    def histories(self) -> list[tuple[int, History]]:
        return [(data.rank, data.summary.history) for data in self.ranks if data.summary.history]

    @cached_property
    def profiles(self) -> list[tuple[RankData, StepProfile]]:
        return [(data, data.summary.profile) for data in self.ranks if data.summary.profile]

    def typical_gpu(self, share: Callable[[StepProfile, GpuIdle], float]) -> "TypicalGpu | None":
        """The rank with a GPU on which a share of the step is the median, if that is large enough to tell."""
        found = [
            TypicalGpu(share(profile, profile.gpu_idle), profile, profile.gpu_idle, bool(data.summary.steps))
            for data, profile in self.profiles
            if profile.gpu_idle
        ]
        middle = statistics.median_low(each.share for each in found) if found else 0
        return next((each for each in found if each.share == middle >= MIN_JOB_LOSS), None)


def _is_steady(late: Contrast) -> bool:
    return late.are_replicas and (
        not late.own.summary.gpu or kernels_are_steadily_longer(late) or _is_host_bound(late)
    )


def _is_host_bound(late: Contrast) -> bool:
    return 2 * excess(late.of_phases(PHASES, lambda phase: phase.kernels_ns)) < late.late_ns


class TypicalGpu(NamedTuple):
    share: float
    profile: StepProfile
    idle: GpuIdle
    has_steps: bool = True

    def of_step(self, time_ns: float) -> str:
        """Returns `3 ms of a 9 ms step`. A loop's repeats are only a guess at steps, and get a share."""
        if not self.has_steps:
            return f"{time_ns / self.profile.step_ns:.0%} of the time"
        return f"{duration(time_ns)} of a {duration(self.profile.step_ns)} step"

    def times_a_step(self, count: float) -> str:
        if not self.has_steps:
            return f"{1e9 * count / self.profile.step_ns:,.0f}× a second"
        return f"{round(count, 1):,g}× a step"


class TimesByName(dict[str, int]):
    """A rank's longest calls. A name that a full list lacks took no longer than the last on it."""

    def __init__(self, calls: list[CallTime], max_names: int) -> None:
        super().__init__((call.name, call.median_ns) for call in reversed(calls))
        self._most_ns = calls[-1].median_ns if len(calls) == max_names else 0

    def __missing__(self, name: str) -> int:
        return self._most_ns


class Claim(NamedTuple):
    """The claims of one rule become one finding, with the words of the costliest."""

    ranks: list[int] | None  # None: the whole job
    lost: float | None  # a share of step time
    evidence: str
    next_step: str
    explains: float = 0  # for a cause that is not a loss of time itself, the most that it may lead to
    picture: str = ""  # if not the rule's usual one
    is_excess: bool = False  # `lost` is a late rank's extra time, and the replay says what that costs
    who: str = ""  # for the headline, if not its ranks
    code: Code | None = None


class Rule(NamedTuple):
    cause: str
    headline: str  # follows "Rank 2" or "The job", and a colon
    picture: str  # the id of the report's section that shows it
    find: Callable[[JobEvidence], Iterable[Claim]]
