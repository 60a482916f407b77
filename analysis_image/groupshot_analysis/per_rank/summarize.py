"""Turns a decoded trace into its tables and summary: a sweep over the host's events, then the GPU's."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from groupshot_analysis.arrays import ABSENT, EVENT, Array, join, select
from groupshot_analysis.per_rank import collectives
from groupshot_analysis.per_rank.coverage import COMMUNICATION, COMPUTE
from groupshot_analysis.per_rank.decoding.decode import DecodedTrace
from groupshot_analysis.per_rank.decoding.sorted_runs import SortedRuns
from groupshot_analysis.per_rank.decoding.vocabulary import Role, has
from groupshot_analysis.per_rank.gpu.device import DeviceSweep, kind_of
from groupshot_analysis.per_rank.gpu.precision import precision_of
from groupshot_analysis.per_rank.host import DATA_LOADING, LAUNCH, HostSweep
from groupshot_analysis.per_rank.steps import StepTimes, find_steps
from groupshot_analysis.per_rank.stepwise.batches import JudgedSteps
from groupshot_analysis.per_rank.stepwise.lane import LaneBuilder, mean_waiting_ns
from groupshot_analysis.per_rank.stepwise.merging import merge_profiles
from groupshot_analysis.per_rank.stepwise.profile import batch_profile
from groupshot_analysis.per_rank.totals import MAX_NAMES, arithmetic_of, largest, tally_of_labels
from groupshot_analysis.per_rank.transfers import split_batches, start_at_calls
from groupshot_analysis.per_rank.versions import versions_in
from groupshot_analysis.summary import COLLECTIVES, LANE, Copies, RankSummary, Series, Step
from groupshot_analysis.tables import TableWriter, Text
from groupshot_analysis.tallies import arithmetic_key, encode_tally
from groupshot_analysis.timestamps import base_time_ns

FILES = ("events.parquet", "operators.parquet", "kernels.parquet", COLLECTIVES, LANE)
_MAX_DECLARED_RANKS = 64


def summarize(
    rank: int, trace: DecodedTrace, scratch: Path, flight_record: collectives.FlightRecord | None = None
) -> RankSummary:
    """Returns the rank's summary, and leaves FILES in `scratch`. The trace must hold an event."""
    vocabulary = trace.vocabulary
    base_ns = base_time_ns(trace.header, trace.first_ns)
    steps = find_steps(trace.step_anchors, vocabulary.names, base_ns)
    host, device = _sweep(rank, trace, base_ns, steps, scratch)
    table, series = _collectives(trace, host, device, steps, flight_record)
    judged, profiles = JudgedSteps(host.outline, device.outline, steps, vocabulary), []
    lane, on_host = LaneBuilder(table, series, vocabulary), join(host.collectives, EVENT)
    for batch in judged:
        profiles.append(batch_profile(batch, on_host, vocabulary))
        host.call_times.note_gpu(batch)
        host.python_times.note_gpu(batch)
        if len(table):
            lane.add(batch)
    np.save(scratch / COLLECTIVES, table)
    np.save(scratch / LANE, pieces := lane.pieces())

    gpu = device.coverage.breakdown()
    roles = vocabulary.roles(np.arange(len(vocabulary.names)))
    is_operator = has(roles, Role.OPERATOR)
    arithmetic = arithmetic_of((device if gpu else host).by_detail, vocabulary)
    copied = np.flatnonzero(device.copies.calls)
    notes = [f"{count:,} events {why} were left out." for why, count in trace.left_out.items() if count]
    if not gpu and any(
        "Launch" in vocabulary.names[label] for label in np.flatnonzero(has(roles, Role.LAUNCH))
    ):
        notes.append("Kernels were launched but none was recorded, so there are no GPU figures.")
    host_name = trace.header.get("host_name")
    return RankSummary(
        rank=rank,
        device=_device_name(trace.header, [stream.device for stream in device.streams]),
        host=host_name if isinstance(host_name, str) else None,
        start_ns=base_ns + trace.first_ns,
        end_ns=base_ns + trace.last_ns,
        base_time_ns=base_ns,
        num_events=trace.events.num_rows,
        repairs=trace.repairs,
        notes=notes,
        gpu=gpu,
        cpu=host.coverage.breakdown(trace.last_ns - trace.first_ns),
        data_loading_ns=host.coverage.total_ns(DATA_LOADING) if has(roles, Role.DATA_LOADING).any() else None,
        operator_calls=int(host.by_label.calls[is_operator].sum()),
        operator_self_ns=int(host.by_label.other[is_operator].sum()),
        kernel_total_ns=int(device.by_label.total_ns.sum()),
        operators=largest(host.by_label, is_operator, vocabulary, lambda _: "operator"),
        annotations=largest(host.by_label, has(roles, Role.ANNOTATION), vocabulary, lambda _: "annotation"),
        kernels=largest(device.by_label, has(roles, Role.DEVICE), vocabulary, kind_of),
        streams=device.streams,
        copies=[
            Copies(vocabulary.names[label], *(int(sums[label]) for sums in _copy_sums(device)))
            for label in copied[np.argsort(-device.copies.total_ns[copied])][:MAX_NAMES].tolist()
        ],
        arithmetic=arithmetic[:MAX_NAMES],
        total_flops=sum(item.flops for item in arithmetic) or None,
        steps_from=steps.source,
        steps=_step_rows(steps, host, device if gpu else host),
        num_warm_up=steps.num_warm_up,
        waiting_ns=mean_waiting_ns(pieces),
        call_times=host.call_times.largest(judged.training_tracks),
        python_times=host.python_times.largest(judged.training_tracks),
        tallies={
            "operators": tally_of_labels(host.by_label, is_operator, vocabulary),
            "kernels": tally_of_labels(device.by_label, has(roles, Role.DEVICE), vocabulary),
            "copies": tally_of_labels(device.copies, has(roles, Role.DEVICE), vocabulary),
            "arithmetic": encode_tally(
                (arithmetic_key(item), item.calls, item.total_ns, 0) for item in arithmetic
            ),
        },
        declared_groups=_declared_groups(trace.header, rank),
        versions=versions_in(trace.header),
        series=series,
        memory=trace.memory.curves(base_ns),
        profile=merge_profiles(profiles),
        precision=precision_of(device.by_label, has(roles, Role.DEVICE), vocabulary) if gpu else None,
        links=flight_record.links if flight_record else [],
    )


def _copy_sums(device: DeviceSweep) -> tuple[Array, Array, Array]:
    return device.copies.calls, device.copies.other, device.copies.total_ns


def _sweep(
    rank: int, trace: DecodedTrace, base_ns: int, steps: StepTimes, scratch: Path
) -> tuple[HostSweep, DeviceSweep]:
    vocabulary = trace.vocabulary
    pids, tids = vocabulary.track_names(0), vocabulary.track_names(1)
    kernels = SortedRuns(scratch / "kernels.runs", EVENT, "start")
    with TableWriter(scratch, "events") as events_table, TableWriter(scratch, "operators") as operators_table:
        host = HostSweep(rank, vocabulary, steps, operators_table, scratch)
        for events, until_ns in trace.events.chunks():
            events["start"] += base_ns
            events["end"] += base_ns
            roles = vocabulary.roles(events["label"])
            host.add(events, roles, min(until_ns, trace.last_ns) + base_ns)
            kernels.add(select(events, has(roles, Role.DEVICE)))
            events_table.write(
                rank=np.full(len(events), rank),
                category=Text(events["label"], vocabulary.categories),
                name=Text(events["label"], vocabulary.names),
                pid=Text(events["track"], pids),
                tid=Text(events["track"], tids),
                start_ns=events["start"],
                duration_ns=events["end"] - events["start"],
                step=steps.number_at(events["start"]),
                stream=events["stream"],
                correlation=events["correlation"],
            )
    with TableWriter(scratch, "kernels") as kernels_table:
        device = DeviceSweep(rank, vocabulary, steps, kernels_table, host.launches, scratch)
        for events, until_ns in kernels.chunks():
            device.add(events, until_ns)
    return host, device


def _collectives(
    trace: DecodedTrace,
    host: HostSweep,
    device: DeviceSweep,
    steps: StepTimes,
    flight_record: collectives.FlightRecord | None,
) -> tuple[Array, list[Series]]:
    on_host, on_device = join(host.collectives, EVENT), join(device.collectives, EVENT)
    vocabulary, launches = trace.vocabulary, join(device.collective_launches, LAUNCH)
    on_device["stream"] = np.maximum(on_device["stream"], 0)  # ABSENT would put it on the host
    calls = join(host.transfer_calls, EVENT)
    start_at_calls(on_host, calls, vocabulary)
    from_host = collectives.describe(on_host, None, vocabulary)
    described, issued = collectives.describe(on_device, launches, vocabulary)
    if flight_record and flight_record.gloo:
        collectives.add_flight_record(*from_host, flight_record.gloo)
    if flight_record and flight_record.nccl:
        # A graph's replay leaves no entry in the recorder.
        is_replayed = has(vocabulary.roles(launches["label"]), Role.GRAPH)
        collectives.add_flight_record(described, np.where(is_replayed, ABSENT, issued), flight_record.nccl)
    on_device, described, issued = split_batches(on_device, described, issued, calls, vocabulary)
    return collectives.tabulate(
        join([on_host, on_device], EVENT), from_host[0] + described, np.append(from_host[1], issued), steps
    )


class _DeclaredGroup(msgspec.Struct):
    ranks: list[int] = []


class _DistributedInfo(msgspec.Struct):
    pg_config: list[_DeclaredGroup] = []


def _declared_groups(header: dict[str, Any], rank: int) -> list[list[int]]:
    try:
        declared = msgspec.convert(header.get("distributedInfo", {}), _DistributedInfo).pg_config
    except msgspec.ValidationError:
        return []
    groups = {tuple(sorted(group.ranks)) for group in declared if rank in group.ranks}
    return [list(ranks) for ranks in sorted(groups) if 1 < len(ranks) <= _MAX_DECLARED_RANKS]


def _step_rows(steps: StepTimes, host: HostSweep, worker: HostSweep | DeviceSweep) -> list[Step]:
    columns = zip(
        steps.numbers.tolist(),
        steps.starts.tolist(),
        (steps.ends - steps.starts).tolist(),
        worker.coverage.per_step_ns(COMPUTE),
        worker.coverage.per_step_ns(COMMUNICATION),
        worker.coverage.per_step_ns(COMMUNICATION, inactive=COMPUTE),
        host.coverage.per_step_ns(DATA_LOADING),
        strict=True,
    )
    return [Step(*row) for row in columns]


def _device_name(header: dict[str, Any], used: list[str]) -> str | None:
    listed = header.get("deviceProperties")
    if not used or not isinstance(listed, list):
        return None
    named = [entry for entry in listed if isinstance(entry, dict) and entry.get("name")]
    in_use = [entry for entry in named if str(entry.get("id")) in used] or named
    return str(in_use[0]["name"]) if in_use else None
