"""Joins what a capture's records and its traces show, and gives each piece of lost time to one cause.

The records cover minutes and name a line, so they come first. The traces' rules add the operator or module,
and the causes that only a trace can show.
"""

import statistics
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from groupshot_analysis.diagnosis.engine.diagnose import Priced, RecordsDiagnosis, is_background
from groupshot_analysis.diagnosis.hardware import HardwareSuspects
from groupshot_analysis.diagnosis.places import located
from groupshot_analysis.diagnosis.rules import RULES
from groupshot_analysis.diagnosis.rules.pricing import Price, price_claims
from groupshot_analysis.diagnosis.rules.rule import Claim, JobEvidence, Rule
from groupshot_core.formats.findings import Finding
from groupshot_core.formats.target import Target

_STEPS_TO_CONTRADICT = 5
_LARGE_SHARE = 0.25


class Found(NamedTuple):
    """A finding, with the rule that made it and the section of the report that shows it."""

    finding: Finding
    rule: Rule | None  # None: the records' engine found it
    is_job_wide: bool
    picture: str
    headline: str = ""  # if it is not the rule's
    who: str = ""  # if not its ranks
    is_unpriced: bool = False  # it is a delay, but the replay was too far off to price it


def run_rules(
    job: JobEvidence, targets: list[Target], records: RecordsDiagnosis | None = None
) -> list[Found]:
    """Returns the findings: a hang, then the costliest first, with advice to the whole job last."""
    priced = [each for each in (records.priced if records else []) if not _has_ended(each, job)]
    found = [Found(each.finding, None, each.is_job_wide, "step", each.headline) for each in priced]
    explained: dict[int, float] = defaultdict(float)
    for each in priced:
        for rank in each.finding.ranks if not each.is_job_wide else []:
            explained[rank] += each.share
    claimed = []
    for rule in RULES:
        claims = []
        for claim in rule.find(job):
            if _is_explained(claim, explained) or _is_known(rule, claim, found):
                found = [_with_detail(result, rule, claim) for result in found]
            else:
                claims.append(claim)
        for claim in claims if rule.cause != "hang" else []:
            for rank in claim.ranks or []:
                explained[rank] += max(claim.lost or 0, claim.explains)
        if claims:
            claimed.append((rule, claims))
    prices = price_claims(job, [claims for _, claims in claimed])
    found += [_merged(job, *pair, price) for pair, price in zip(claimed, prices, strict=True) if price]
    nodes = {data.rank: data.node for data in job.ranks}
    found = _with_hardware(found, job.hardware)
    workers = [replace(target, node=nodes.get(target.rank) or target.node) for target in targets]
    racks = {target.rank: target.rack for target in targets}
    return sorted(
        (result._replace(finding=located(result.finding, workers, racks)) for result in found),
        key=lambda result: (
            result.finding.cause != "hang",
            result.is_job_wide if result.rule else is_background(result.finding, result.is_job_wide),
            -(result.finding.lost_pct or 0),
        ),
    )


def _with_hardware(found: list[Found], hardware: HardwareSuspects) -> list[Found]:
    """The records' findings have had their turn, and may have named the same hardware."""
    kept = [result for result in found if result.rule is None]
    named = {(result.finding.cause, rank) for result in kept for rank in result.finding.ranks}
    for result in filter(lambda result: result.rule, found):
        for finding, headline in hardware.explained(result.finding):
            if not headline:
                kept.append(result)
            elif (finding.cause, finding.ranks[0]) not in named:
                kept.append(result._replace(finding=finding, headline=headline, is_job_wide=False))
    return kept


def _has_ended(priced: Priced, job: JobEvidence) -> bool:
    """Returns whether the trace lacks a large, steady delay that the records before it have."""
    own_ns = {
        data.rank: profile.step_ns - profile.blocked_ns
        for data, profile in job.profiles
        if profile.num_steps >= _STEPS_TO_CONTRADICT and data.summary.series
    }
    theirs = [own_ns[rank] for rank in priced.finding.ranks if rank in own_ns]
    others = [time_ns for rank, time_ns in own_ns.items() if rank not in priced.finding.ranks]
    if not (priced.is_steady and (priced.finding.lost_pct or 0) >= 100 * _LARGE_SHARE and theirs and others):
        return False
    step_ns = statistics.median(profile.step_ns for _, profile in job.profiles)
    return max(theirs) - min(others) < priced.share / 5 * step_ns


def _is_explained(claim: Claim, explained: dict[int, float]) -> bool:
    """Returns whether earlier findings already explain this loss. A throttled rank, say, is also slow."""
    lost = claim.lost
    return bool(lost and claim.ranks and all(2 * explained[rank] >= lost for rank in claim.ranks))


def _is_known(rule: Rule, claim: Claim, found: list[Found]) -> bool:
    """Returns whether the records gave this cause, on these ranks."""
    return any(
        result.rule is None
        and result.finding.cause == rule.cause
        and (result.is_job_wide or set(claim.ranks or [-1]) <= set(result.finding.ranks))
        for result in found
    )


def _with_detail(result: Found, rule: Rule, claim: Claim) -> Found:
    """Adds the operator, kernel or module that a trace names to the records' finding of the same delay."""
    finding = result.finding
    if result.rule is None and rule.cause == finding.cause == "pipeline_imbalance" and claim.lost:
        # The records know no schedule, so the replay's price is the better one.
        finding = replace(finding, evidence=claim.evidence, lost_pct=round(100 * claim.lost, 1))
        return (
            Found(finding, rule, False, rule.picture, who=claim.who)
            if claim.ranks == finding.ranks
            else result
        )
    has_no_name = result.rule is None and finding.cause == "slow_code" and finding.code is None
    if has_no_name and rule.cause == "checkpoint_stall" and claim.ranks == finding.ranks:  # by its writes
        return result._replace(
            finding=replace(finding, cause=rule.cause, evidence=claim.evidence, next_step=claim.next_step)
        )
    is_same = (
        result.rule is None and rule.cause == "slow_compute" and finding.cause in (rule.cause, "slow_code")
    )
    if not is_same or claim.ranks != finding.ranks[:1]:
        return result
    evidence = f"{finding.evidence} In the trace, {claim.evidence[0].lower()}{claim.evidence[1:]}"
    next_step = finding.next_step if finding.code else claim.next_step
    return result._replace(
        finding=replace(finding, evidence=evidence, next_step=next_step, code=finding.code or claim.code)
    )


def _merged(job: JobEvidence, rule: Rule, claims: list[Claim], price: Price) -> Found:
    worst = max(claims, key=lambda claim: claim.lost or claim.explains)
    analysed = [data.rank for data in job.ranks]
    ranks = {rank for claim in claims for rank in (analysed if claim.ranks is None else claim.ranks)}
    lost_pct = None if price.lost is None else round(100 * min(price.lost, 1), 1)
    evidence = worst.evidence + price.remark
    if worst.is_excess and len(stages := {job.layout.stage_of.get(rank) for rank in ranks}) == 1:
        evidence += "".join(f" Its peers are the other ranks of stage {stage}." for stage in stages - {None})
    if worst.is_excess and not any(data.summary.steps for data in job.ranks):
        evidence += " The traces have no steps: a repeat of their loop stands in for one."
    finding = Finding(
        rule.cause, sorted(ranks), evidence, worst.next_step, lost_pct=lost_pct, code=worst.code
    )
    is_unpriced = price.lost is None and (worst.is_excess or rule.cause == "pipeline_imbalance")
    return Found(
        finding, rule, worst.ranks is None, worst.picture or rule.picture, "", worst.who, is_unpriced
    )
