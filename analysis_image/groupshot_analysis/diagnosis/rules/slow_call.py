"""An operator or annotation holds up the host for far longer than on the rank's replicas, step after step.

This needs no phases. Behind queued GPU work such a pause is free, so it counts only as far as the rank is
late.
"""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from groupshot_analysis.diagnosis.contrast import Contrast
from groupshot_analysis.diagnosis.rules.python_function import suggesting_stacks, with_function
from groupshot_analysis.diagnosis.rules.rule import Claim, JobEvidence, Rule, TimesByName
from groupshot_analysis.per_rank.stepwise.call_times import MAX_NAMES
from groupshot_analysis.summary import CallTime
from groupshot_analysis.units import duration

_CLEAR_RATIO = 3
_MIN_EXCESS_NS = 1_000_000
_MINOR = 0.25  # of the largest excess
_MAX_NAMED = 3


class SlowCall(NamedTuple):
    call: CallTime
    extra_ns: float

    @property
    def place(self) -> str:
        return self.call.name if self.call.is_operator else f"“{self.call.name}”, between its operators"

    def __str__(self) -> str:
        idle_ns, gpu = self.call.gpu_idle_ns, ""
        if idle_ns is not None:
            idles = f"idles for {duration(min(idle_ns, self.extra_ns))} of that"
            gpu = f" (its GPU {idles if idle_ns >= _MINOR * self.extra_ns else 'has work queued then'})"
        return f"{duration(self.extra_ns)} a step more than its peers in {self.place}{gpu}"


def slow_calls(late: Contrast) -> list[SlowCall]:
    """Returns the calls with a large and steady excess, the largest first."""
    theirs, found = [TimesByName(peer.summary.call_times, MAX_NAMES) for peer in late.peers], []
    for call in late.own.summary.call_times if late.are_replicas else []:
        # On a CPU these do the arithmetic, and a busy core slows them too.
        is_arithmetic = not late.own.summary.gpu and call.name.startswith("aten::")
        if call.low_ns >= _MIN_EXCESS_NS and not is_arithmetic:
            their_ns = statistics.median(times[call.name] for times in theirs)
            if call.low_ns >= _CLEAR_RATIO * their_ns:
                found.append(SlowCall(call, call.median_ns - their_ns))
    found.sort(key=lambda slow: -slow.extra_ns)
    return [slow for slow in found[:_MAX_NAMED] if slow.extra_ns >= _MINOR * found[0].extra_ns]


def find(job: JobEvidence, in_operator: bool) -> Iterator[Claim]:
    for late in job.late.values():
        found = sorted(slow_calls(late), key=lambda slow: not slow.call.is_operator)
        if not found or found[0].call.is_operator != in_operator:
            continue
        extra_ns, step_ns = sum(slow.extra_ns for slow in found), late.own.profile.step_ns
        lost_ns = min(extra_ns, late.late_ns)
        if lost_ns >= job.min_loss * step_ns and 2 * extra_ns >= late.late_ns:
            felt = max(found, key=lambda slow: (slow.call.gpu_idle_ns or 0, slow.extra_ns))
            next_step = (
                f"Find what this rank alone does in {felt.place}{', and then in the rest' * (len(found) > 1)}"
            )
            claim = Claim(
                [late.rank],
                lost_ns / step_ns,
                f"Rank {late.rank} spends {', and '.join(map(str, found))}. Its peers wait "
                f"{duration(late.late_ns)} a step for it.",
                suggesting_stacks(next_step, late),
                is_excess=True,
            )
            yield with_function(claim, late)


RULE = Rule("slow_compute", "slow in an operator", "operators", partial(find, in_operator=True))
ANNOTATION_RULE = Rule("slow_code", "slow in its own code", "phases", partial(find, in_operator=False))
