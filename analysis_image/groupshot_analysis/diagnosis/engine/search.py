"""Finds where two sets of stacks differ: the outermost frame of the user's code that tells them apart."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from groupshot_analysis.diagnosis.engine.account import Account, AccountEntry, total_ms
from groupshot_core.formats.findings import Code
from groupshot_core.formats.frames import Frame

# A function that the other side does not run; one line; or what is left of a function, over many lines.
Extent = Literal["function", "line", "scattered"]
EXCLUSIVE = 0.05  # of one side's time, at most, on the other
_DOMINANT = 0.6
# Frameworks and decorators call these on every rank, so what they call says more.
RELAYS = re.compile(r"<.*|__\w+__|_?(on|maybe|before|after)_.*|forward|run|main|inner|wrap\w*|call(back)?")


@dataclass
class Excess:
    """Stacks that share their first frames, and take longer than on the other side."""

    own: list[AccountEntry]
    theirs: list[AccountEntry]
    depth: int  # of the last function that they share
    extent: Extent

    @cached_property
    def ms(self) -> float:
        return total_ms(self.own) - total_ms(self.theirs)

    @property
    def is_exclusive(self) -> bool:
        return total_ms(self.theirs) <= EXCLUSIVE * total_ms(self.own)

    @property
    def is_evaluation(self) -> bool:
        runs_model = any(entry.phase == "forward" for entry in self.own)
        return runs_model and self.share(lambda entry: entry.activity == "evaluation") >= 0.5

    @property
    def num_slices(self) -> int:
        seen = 0
        for entry in self.own:
            seen |= entry.slices
        return seen.bit_count()

    def share(self, weight: Callable[[AccountEntry], float]) -> float:
        """Returns the part of the excess that has some property."""
        own_ms, their_ms = (
            sum(entry.ms * weight(entry) for entry in side) for side in (self.own, self.theirs)
        )
        return (own_ms - their_ms) / self.ms if self.ms > 0 else 0

    @cached_property
    def place(self) -> "Place":
        return place_of(self.own, self.depth)


class Place(NamedTuple):
    frame: Frame | None = None  # in the user's code
    inside: Frame | None = None  # what most of the time is in, beneath that line

    @property
    def code(self) -> Code | None:
        return self.frame.code if self.frame else None


class Search(NamedTuple):
    loop_functions: set[tuple[str, str]]  # both sides run these, whatever the samples say
    least_ms: float
    counts: Callable[[Excess], bool]

    def run(self, own: list[AccountEntry], theirs: list[AccountEntry]) -> list[Excess]:
        their_roots = _grouped(theirs, lambda entry: entry.frames[0][:2] if entry.frames else None)
        return [
            excess
            for root, group in _grouped(
                own, lambda entry: entry.frames[0][:2] if entry.frames else None
            ).items()
            if root
            for excess in self._inside(group, their_roots.get(root, []), 0)
        ]

    def _inside(self, own: list[AccountEntry], theirs: list[AccountEntry], depth: int) -> list[Excess]:
        def branch(entry: AccountEntry) -> Hashable:
            callee = entry.frames[depth + 1] if len(entry.frames) > depth + 1 else None
            return (
                callee[:2]
                if callee and callee.is_users
                else (entry.frames[depth].line, callee and callee[:2])
            )

        found, their_branches = [], _grouped(theirs, branch)
        for key, group in _grouped(own, branch).items():
            if total_ms(group) >= self.least_ms:
                found += self._in_branch(group, their_branches.get(key, []), depth)
        taken = {id(entry) for excess in found for entry in (*excess.own, *excess.theirs)}
        own_rest, their_rest = ([entry for entry in side if id(entry) not in taken] for side in (own, theirs))
        rest = Excess(own_rest, their_rest, depth, "scattered")
        is_users = own[0].frames[depth].is_users
        return [*found, rest] if is_users and rest.ms >= self.least_ms and self.counts(rest) else found

    def _in_branch(self, own: list[AccountEntry], theirs: list[AccountEntry], depth: int) -> list[Excess]:
        callee = own[0].frames[depth + 1] if len(own[0].frames) > depth + 1 else None
        is_in_loop = callee is not None and callee[:2] in self.loop_functions
        if callee and callee.is_users:
            whole = Excess(own, theirs, depth + 1, "function")
            if whole.is_exclusive and not is_in_loop:
                return [whole] if self.counts(whole) else []
            return self._inside(own, theirs, depth + 1)
        is_framework = is_in_loop and callee is not None and not callee.file.startswith("torch/")
        calls_back = any(frame.is_users for entry in own for frame in entry.frames[depth + 1 :])
        found = self._inside(own, theirs, depth + 1) if is_framework or calls_back else []
        line = Excess(own, theirs, depth, "line")
        if is_framework or total_found_ms(found) >= _DOMINANT * line.ms:
            return found
        return [line] if line.ms >= self.least_ms and self.counts(line) else found


def total_found_ms(found: Sequence[Excess]) -> float:
    return sum(excess.ms for excess in found)


def _grouped(
    entries: list[AccountEntry], key: Callable[[AccountEntry], Hashable]
) -> dict[Hashable, list[AccountEntry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def z_score(excess: Excess, own: Account, theirs: Account) -> float:
    """Returns by how many standard errors of the sampling the two sides differ."""
    own_ms, their_ms = total_ms(excess.own), total_ms(excess.theirs)
    if not own.num_samples or not theirs.num_samples:
        return 0
    precisions = (1 / own.sample_ms, 1 / theirs.sample_ms)
    common_ms = (own_ms * precisions[0] + their_ms * precisions[1]) / sum(precisions)
    spared = max(1 - common_ms / max(own.step_ms, theirs.step_ms), 0.25)
    return excess.ms / math.sqrt(common_ms * spared * (own.sample_ms + theirs.sample_ms) or math.inf)


def place_of(entries: list[AccountEntry], depth: int) -> Place:
    """Returns the line to report for stacks that share a function at this depth."""
    entries = [entry for entry in entries if len(entry.frames) > depth]
    if not entries:
        return Place()
    while (deeper := _relayed_to(entries, depth)) is not None:
        entries, depth = deeper
    frames = _heaviest(entries, lambda entry: entry.frames[depth])[0].frames
    at = next((index for index in range(depth, -1, -1) if frames[index].is_users), None)
    while at and frames[at].name.startswith("<") and frames[at - 1].file == frames[at].file:
        at -= 1  # a comprehension goes by the function that holds it
    frame = None if at is None else frames[at]
    calling = [entry for entry in entries if len(entry.frames) > depth + 1]
    callees = _heaviest(calling, lambda entry: entry.frames[depth + 1][:2]) if calling else []
    inside = None
    if 2 * total_ms(callees) > total_ms(entries):
        inside = _heaviest(callees, lambda entry: entry.frames[depth + 1])[0].frames[depth + 1]
    return Place(frame, None if inside and inside.is_users and inside.name.startswith("<") else inside)


def _relayed_to(entries: list[AccountEntry], depth: int) -> tuple[list[AccountEntry], int] | None:
    """Returns the user's function that a library or a mere relay spends most of its time in."""
    frame = entries[0].frames[depth]
    if frame.is_users and not RELAYS.fullmatch(frame.name):
        return None

    def next_users(entry: AccountEntry) -> tuple[int, tuple[str, str]] | None:
        deeper = enumerate(entry.frames[depth + 1 :], depth + 1)
        return next(((index, callee[:2]) for index, callee in deeper if callee.is_users), None)

    group = _heaviest(entries, next_users)
    callee = next_users(group[0])
    return (group, callee[0]) if callee and total_ms(group) >= _DOMINANT * total_ms(entries) else None


def _heaviest(entries: list[AccountEntry], key: Callable[[AccountEntry], Hashable]) -> list[AccountEntry]:
    return max(_grouped(entries, key).values(), key=total_ms)


def busiest_place(entries: list[AccountEntry]) -> Place:
    """Returns the user's function that a thread or a loader's process spends the most time under."""
    first_users = {
        id(entry): next((index for index, frame in enumerate(entry.frames) if frame.is_users), None)
        for entry in entries
    }
    with_users = [entry for entry in entries if first_users[id(entry)] is not None]
    if not with_users:
        leaves = Counter[Frame]()
        for entry in filter(lambda entry: entry.frames, entries):
            leaves[entry.frames[-1]] += round(1000 * entry.ms)
        return Place(None, leaves.most_common(1)[0][0] if leaves else None)

    def start(entry: AccountEntry) -> tuple[int, tuple[str, str]]:
        index = first_users[id(entry)] or 0
        return index, entry.frames[index][:2]

    group = _heaviest(with_users, start)
    return place_of(group, start(group[0])[0])
