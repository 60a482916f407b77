"""The late rank's extra time is between steps, in a DataLoader."""

import statistics
from collections.abc import Iterator

from groupshot_analysis.diagnosis.contrast import ComparedRank, Contrast, excess, ratio
from groupshot_analysis.diagnosis.rules.from_records.recurring import recurring
from groupshot_analysis.diagnosis.rules.python_function import with_function
from groupshot_analysis.diagnosis.rules.rule import MIN_LOSS, Claim, JobEvidence, Rule
from groupshot_analysis.diagnosis.rules.slow_compute import hidden_in_input_ns, is_beyond_noise
from groupshot_analysis.summary import INPUT
from groupshot_analysis.units import duration

_CLEAR_RATIO = 3
_MIN_STALLS = 3
_NEXT_STEP = "Check the rank's storage, the size of its samples, and how many DataLoader workers it has."


def find(job: JobEvidence) -> Iterator[Claim]:
    claimed = set()
    for late in job.late.values():
        if late.are_replicas and (times := extra_input(late)) and is_in_loader(late, times):
            own_ns, theirs_ns = late.of(_loader_ns)
            claimed.add(late.rank)
            claim = Claim(
                [late.rank],
                min(late.late_ns, excess(times)) / late.own.profile.step_ns,
                f"Rank {late.rank} spends {duration(own_ns)} a step in its DataLoader, "
                f"against {duration(theirs_ns)} on its peers, which wait {duration(late.late_ns)} a step "
                "for it.",
                _NEXT_STEP,
                is_excess=True,
            )
            yield with_function(claim, late)
    # Stalls too rare for the window to hold. Those that most ranks have are the ends of epochs.
    stalled = {
        rank: found
        for rank, history in job.histories
        if (found := recurring(history.loader_stalls, history.until_ns, _MIN_STALLS))
        and found.share >= MIN_LOSS
    }
    for rank, found in stalled.items():
        if rank not in claimed and 2 * len(stalled) <= len(job.histories) and _is_rare(job, found.period_ns):
            evidence = (
                f"The DataLoader of rank {rank} stalls for {duration(found.pause_ns)} "
                f"every {duration(found.period_ns)}."
            )
            yield Claim([rank], found.share, evidence, _NEXT_STEP, picture="records")


def _is_rare(job: JobEvidence, period_ns: float) -> bool:
    summary = job.ranks[0].summary
    return _MIN_STALLS * period_ns > summary.end_ns - summary.start_ns


def is_in_loader(late: Contrast, input_times_ns: tuple[float, float]) -> bool:
    return 2 * excess(late.of(_loader_ns)) >= excess(input_times_ns)


def extra_input(late: Contrast) -> tuple[float, float] | None:
    """The rank's and its peers' time on input, if the difference is real and is why the rank is late."""
    own, theirs = late.of(lambda member: _usual_mean(member.profile.input_ns))
    own -= hidden_in_input_ns(late)
    if 3 * (own - theirs) < late.late_ns or own - theirs < MIN_LOSS * late.own.profile.step_ns:
        return None
    typical_ns = excess(late.of_phases([INPUT], lambda phase: phase.total_ns))
    # The delay may come before another call in each step. With a GPU, such a sum is steady enough to use.
    steady_ns = excess(late.of(_lower_quartile_ns)) if late.own.summary.gpu else 0
    if is_beyond_noise(late, max(typical_ns, steady_ns)):
        return own, theirs
    # It comes in bursts. So do collections and saves, which only a DataLoader's span or the records rule out.
    is_input = 2 * excess(late.of(_loader_ns)) >= own - theirs or (
        late.own.profile.loader_ns is None
        and (history := late.own.summary.history)
        and history.times_collections
    )
    return (own, theirs) if is_input and ratio((own, theirs)) >= _CLEAR_RATIO else None


def _usual_mean(times_ns: list[int]) -> float:
    """One hiccup is not a slow pipeline."""
    return statistics.fmean(sorted(times_ns)[:-1] or [0])


def _lower_quartile_ns(member: ComparedRank) -> float:
    return sorted(member.profile.input_ns)[(member.profile.num_steps - 1) // 4]


def _loader_ns(member: ComparedRank) -> float:
    return _usual_mean([step.data_loading_ns for step in member.summary.judged_steps])


RULE = Rule("data_loading", "slow to load data", "phases", find)
