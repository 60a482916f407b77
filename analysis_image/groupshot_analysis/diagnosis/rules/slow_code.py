"""Time is lost between steps, and in no DataLoader. Only a trace with stacks names the function."""

from collections.abc import Iterator

from groupshot_analysis.diagnosis.contrast import excess
from groupshot_analysis.diagnosis.rules.data_loading import extra_input, is_in_loader
from groupshot_analysis.diagnosis.rules.python_function import with_function, with_function_between_steps
from groupshot_analysis.diagnosis.rules.rule import Claim, JobEvidence, Rule
from groupshot_analysis.diagnosis.rules.whole_job.starved_input import idle_between_steps
from groupshot_analysis.units import duration

_NEXT_STEP = "See what runs between steps: on the live job, `groupshot diagnose` names the line."
_MOVE_IT = "Move that call off the training thread, or make it less often."


def find(job: JobEvidence) -> Iterator[Claim]:
    for late in job.late.values():
        if late.are_replicas and (times := extra_input(late)) and not is_in_loader(late, times):
            claim = Claim(
                [late.rank],
                min(late.late_ns, excess(times)) / late.own.profile.step_ns,
                f"Rank {late.rank} spends {duration(times[0])} a step before its forward pass, outside any "
                f"DataLoader, against {duration(times[1])} on its peers, which wait "
                f"{duration(late.late_ns)} a step for it.",
                _NEXT_STEP,
                is_excess=True,
            )
            yield with_function(claim, late, _MOVE_IT)


def find_in_whole_job(job: JobEvidence) -> Iterator[Claim]:
    if gpu := idle_between_steps(job, in_loader=False):
        evidence = (
            f"The GPU idles for {gpu.of_step(gpu.idle.input_ns)} "
            "while the host is between steps, outside any DataLoader."
        )
        yield with_function_between_steps(Claim(None, gpu.share, evidence, _NEXT_STEP), job, gpu, _MOVE_IT)


RULE = Rule("slow_code", "slow between steps", "phases", find)
JOB_RULE = RULE._replace(find=find_in_whole_job)
