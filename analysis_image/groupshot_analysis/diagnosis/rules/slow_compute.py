"""The late rank's extra time is in the model: more operators, slower ones, or a pause between two of them."""

import statistics
from collections.abc import Iterator

from groupshot_analysis.diagnosis.contrast import (
    ComparedRank,
    Contrast,
    excess,
    kernels_are_steadily_longer,
    ratio,
)
from groupshot_analysis.diagnosis.rules.python_function import suggesting_stacks, with_function
from groupshot_analysis.diagnosis.rules.rule import Claim, JobEvidence, Rule
from groupshot_analysis.diagnosis.rules.slow_call import slow_calls
from groupshot_analysis.per_rank.decoding.vocabulary import MODULE
from groupshot_analysis.summary import FORWARD, INPUT, PHASES, PhaseTimes
from groupshot_analysis.units import duration

_MODEL = PHASES[1:]
_MIN_EXCESS, _MIN_EXCESS_ON_GPU = 0.12, 0.04  # of the peers' typical step
_MIN_EXCESS_NS = 1_000_000
_SLOWER_ON_CPU = 1.3  # cores that share caches differ by less
_CLEAR_RATIO = 2
_CHECK_CODE = "Find what that code does on this rank alone"
_CHECK_HARDWARE = "Check the clocks, temperature and other tenants of the rank's hardware, or move it."


def work_ns(phase: PhaseTimes) -> float:
    return phase.operators_ns + phase.kernels_ns


def is_beyond_noise(late: Contrast, excess_ns: float) -> bool:
    _, typical_ns = late.of_phases(PHASES, lambda phase: phase.total_ns)
    least_share = _MIN_EXCESS_ON_GPU if late.own.summary.gpu else _MIN_EXCESS
    return excess_ns >= max(least_share * typical_ns, _MIN_EXCESS_NS)


def operators_are_slower(late: Contrast) -> bool:
    times = late.of_phases(_MODEL, work_ns)
    if not is_beyond_noise(late, excess(times)):
        return False
    if late.own.summary.gpu:
        return kernels_are_steadily_longer(late)
    # An operator that outlasts the scheduler's time slice is slower in every step on a busier core.
    # Time on the CPU tells that from real slowness. Without it, only a wide margin does.
    if cpu := late.of_records(lambda history: history.cpu_ns):
        return (
            ratio(times) >= _SLOWER_ON_CPU
            and 3 * excess(cpu) >= excess(times)
            and ratio(cpu) > 1 + _MIN_EXCESS
        )
    return ratio(times) >= (_SLOWER_ON_CPU if late.share >= 2 * _MIN_EXCESS else _CLEAR_RATIO)


def hidden_in_input_ns(late: Contrast) -> float:
    """A pause before a model's first operator looks like input in a trace. The records know the model."""
    in_forward_ns = excess(late.of_records(lambda history: history.phases_ns.get(FORWARD)))
    unseen_ns = in_forward_ns - excess(late.of_phases([FORWARD], lambda phase: phase.mean_ns))
    in_input_ns = excess(late.of_phases([INPUT], lambda phase: phase.outside_ns))
    return in_input_ns if 0 < in_input_ns <= 2 * unseen_ns else 0


def find(job: JobEvidence) -> Iterator[Claim]:
    for late in job.late.values():
        hidden_ns = hidden_in_input_ns(late)
        extra_ns = excess(late.of_phases(_MODEL, lambda phase: phase.mean_ns)) + hidden_ns
        if 3 * extra_ns < late.late_ns:
            continue
        causes = [_pause(late, hidden_ns), *([_more_calls(late), _slower(late)] if late.are_replicas else [])]
        found = max(filter(None, causes), key=lambda cause: cause[0], default=None)
        if found and 3 * found[0] >= min(extra_ns, late.late_ns):  # the cause must account for the loss
            time_ns, what, next_step = found
            is_in_code = next_step == _CHECK_CODE
            claim = Claim(
                [late.rank],
                min(extra_ns, late.late_ns) / late.own.profile.step_ns,
                f"Rank {late.rank} {what}.{_module(late, time_ns)} "
                f"Its peers wait {duration(late.late_ns)} a step for it.",
                suggesting_stacks(next_step, late) if is_in_code else next_step,
                is_excess=late.are_replicas,
            )
            yield with_function(claim, late) if is_in_code else claim


def _pause(late: Contrast, hidden_ns: float) -> tuple[float, str, str] | None:
    own, theirs = late.of_phases(_MODEL, lambda phase: phase.outside_ns)
    time_ns = own + hidden_ns - theirs
    if not is_beyond_noise(late, time_ns):
        return None
    usual = {(each.phase, each.before, each.call): each.time_ns for each in late.peers[0].profile.pauses}
    pauses = [each for each in late.own.profile.pauses if each.phase != INPUT]
    pause = max(pauses, key=lambda p: p.time_ns - usual.get((p.phase, p.before, p.call), 0), default=None)
    if 2 * hidden_ns > time_ns:
        where = "at the start of the forward pass"
    elif pause and 4 * pause.time_ns > time_ns:
        where = (
            f"in {pause.phase}, before call {pause.call} of {pause.before}"
            if pause.before
            else f"as {pause.phase} ends"
        )
    elif late.are_replicas and own >= _CLEAR_RATIO * theirs:
        where = "spread over the step"
    else:
        return None
    if (found := slow_calls(late)) and 2 * found[0].extra_ns >= time_ns:
        where += f", inside “{found[0].call.name}”"
    return (
        time_ns,
        f"spends {duration(time_ns)} a step more than its peers outside operators, {where}",
        _CHECK_CODE,
    )


def _more_calls(late: Contrast) -> tuple[float, str, str] | None:
    more = [(own, theirs) for own, theirs in late.sites() if own.phase != INPUT and own.calls > theirs.calls]
    time_ns = sum(own.time_ns - theirs.time_ns for own, theirs in more)
    # A site that is missing from a peer's list may only be too small for it.
    if not (excess(late.of_phases(_MODEL, lambda phase: phase.calls)) > 0 and is_beyond_noise(late, time_ns)):
        return None
    own, theirs = more[0]
    what = (
        f"calls {own.name} {own.calls}× a step in {own.phase}, against {theirs.calls}× on its peers: "
        f"{duration(time_ns)} of extra operators"
    )
    # These also make the operators as a whole slower, and are the better account of it.
    return 2 * time_ns, what, _CHECK_CODE


def _slower(late: Contrast) -> tuple[float, str, str] | None:
    if not operators_are_slower(late):
        return None
    times = late.of_phases(_MODEL, work_ns)
    if late.own.summary.gpu:
        kind, worst = "kernels", _slowest_kernel(late)
    else:
        own, theirs = next(pair for pair in late.sites() if pair[0].phase != INPUT)
        kind, worst = "operators", f"{own.name} in {own.phase} ({duration(own.time_ns - theirs.time_ns)})"
    what = (
        f"takes {duration(times[0])} a step over {kind} that take its peers {duration(times[1])}; most of "
        f"all {worst}"
    )
    if late.own.summary.total_flops or late.of_records(lambda history: history.input_elements):
        return excess(times), what, _CHECK_HARDWARE
    return excess(times), what, f"{_CHECK_HARDWARE} A capture with --shapes would rule out larger inputs."


def _slowest_kernel(late: Contrast) -> str:
    def time_ns(member: ComparedRank, name: str) -> float:
        total_ns = sum(kernel.total_ns for kernel in member.summary.kernels if kernel.name == name)
        return total_ns / max(len(member.summary.steps), member.profile.num_steps)

    names = [kernel.name for kernel in late.own.summary.kernels if kernel.kind == "compute"]
    name = max(names, key=lambda name: time_ns(late.own, name) - time_ns(late.peers[0], name), default="")
    return name.removeprefix("void ")[:60]


def _module(late: Contrast, time_ns: float) -> str:
    """The innermost module that took much of the extra time, by the records or by a trace with stacks."""
    own, theirs = _modules_ns(late.own), [_modules_ns(peer) for peer in late.peers]
    found = []
    for name, own_ns in own.items():
        usual = [each[name] for each in theirs if name in each]
        usual_ns = statistics.median(usual) if usual else own_ns
        if 5 * (own_ns - usual_ns) >= time_ns and own_ns >= _CLEAR_RATIO * usual_ns:
            found.append((own_ns - usual_ns, name, own_ns, usual_ns))
    if not found:
        return ""
    near_largest = [each for each in found if 2 * each[0] >= max(found)[0]]
    _, name, own_ns, usual_ns = max(
        near_largest, key=lambda each: (each[1].count("."), each[2] / (each[3] + 1))
    )
    module, _, operation = name.rpartition(" ")
    return f" The {operation} of module {module} takes {duration(own_ns)}, against {duration(usual_ns)}."


def _modules_ns(member: ComparedRank) -> dict[str, float]:
    summary = member.summary
    traced = {
        f"{span.name.removeprefix(MODULE)} forward": span.total_ns / summary.num_periods(member.profile)
        for span in summary.annotations
        if span.name.startswith(MODULE)
    }
    return traced or dict(summary.history.modules_ns if summary.history else {})


RULE = Rule("slow_compute", "slow to compute", "phases", find)
