"""Stores the traces, then the manifest that names them."""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from isal import igzip

from groupshot_analysis.diagnosis.hangs.stored import HANG, StoredHang
from groupshot_analysis.importing.cycles import choose_cycle
from groupshot_analysis.importing.dumps import find_dumps, read_dumps
from groupshot_analysis.importing.ranks import find_world_size, group_by_rank, one_for_each_rank
from groupshot_analysis.importing.single_pass import MappedTrace, map_files
from groupshot_analysis.importing.sources import default_job_name, open_sources
from groupshot_analysis.importing.survey import TraceFile, survey
from groupshot_core.errors import GroupshotError
from groupshot_core.formats.layout import MANIFEST, capture_in, new_capture_id, upload_keys
from groupshot_core.formats.manifest import Manifest, Snapshot, build_manifest
from groupshot_core.formats.request import Request
from groupshot_core.formats.target import Reason, State, StoredFile, Target, target_id_for
from groupshot_core.store import Store, fingerprint_of
from groupshot_core.traces import TraceReader

_MAX_NAMES = 5


class NoTracesError(GroupshotError):
    pass


class ImportResult(NamedTuple):
    capture: Store
    manifest: Manifest
    notes: list[str]  # on the cycle that was taken, and on files that were left out


class _Unread(msgspec.Struct, gc=False):
    pass


def import_traces(
    source: Path | Sequence[Path],
    store: Store,
    *,
    job: str | None = None,
    ranks: Mapping[str, int] | None = None,
    match: str | None = None,
    world_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    cycle: int | None = None,
    on_mapped: Callable[[Target], None] | None = None,
) -> ImportResult:
    """Makes a capture of the traces in folders, archives or files.

    `ranks` gives the rank of files by name. `match` is a shell pattern for the names to take. `cycle` counts
    the profiler's cycles from 1, and the default is the latest whole one. With `on_mapped`, a trace is also
    mapped in the same read where that can be done, and its target is reported, for `analyze_capture` to skip.
    """
    paths = [source] if isinstance(source, Path) else source
    with open_sources(paths, match) as files, tempfile.TemporaryDirectory(prefix="groupshot-map-") as scratch:
        dumps = find_dumps(files, ranks or {})
        dump_names = {name for _, name in dumps.values()}
        others = [file for file in files if file[1] not in dump_names]
        given = {name: rank for name, rank in (ranks or {}).items() if name not in dump_names}
        mapping = map_files(others, given, Path(scratch)) if on_mapped else ()
        traces, mapped, notes = _survey_all(others, mapping, progress or (lambda done, total: None))
        if not traces:
            where = f"{', '.join(map(str, paths))} {'holds' if len(paths) == 1 else 'hold'}"
            raise NoTracesError(
                " ".join([f"{where} no PyTorch trace{f' that matches {match}' if match else ''}.", *notes]),
                "Traces are .json, .json.gz or .json.zst files from torch.profiler. Flight Recorder dumps "
                "have names that end in their rank. To open a .zip or .tar.gz, give its own path.",
            )
        claims, unplaced = group_by_rank(traces, given)
        chosen, cycle_notes = choose_cycle(claims, cycle)
        by_rank = one_for_each_rank(chosen)
        if world_size is None and not any(trace.stated("world_size") for trace in by_rank.values()):
            world_size = max(claims) + 1 if max(claims) > max(by_rank) else None  # other cycles have more
        world_size = find_world_size(by_rank, len(unplaced), world_size)
        damage = [f"{trace.name}: {trace.error.cause}" for trace in unplaced if trace.error]
        notes = [*cycle_notes, *notes, *(f"Of no known rank, {text}" for text in damage)]
        job = (job or "").strip() or default_job_name(paths)
        imported = _store(store, job, by_rank, world_size, dumps, damage, notes)
        for target in imported.manifest.delivered:
            results = mapped.get(by_rank[target.rank].name)
            if on_mapped and results and results.publish(imported.capture, target):
                on_mapped(target)
        return imported


def _survey_all(
    files: Sequence[tuple[Path, str]], mapping: Iterable[MappedTrace], progress: Callable[[int, int], None]
) -> tuple[list[TraceFile], dict[str, MappedTrace], list[str]]:
    """Returns the traces among the files, those that were mapped by name, and a note on the other files."""
    mapped: dict[str, MappedTrace] = {}
    for results in mapping:
        mapped[results.trace.name] = results
        progress(len(mapped), len(files))
    traces, skipped, num_done = [], [], len(mapped)
    for path, name in files:
        if name in mapped:
            traces.append(mapped[name].trace)
            continue
        if trace := survey(path, name):
            traces.append(trace)
        else:
            skipped.append(name)
        num_done += 1
        progress(num_done, len(files))
    more = f" and {len(skipped) - _MAX_NAMES} more" if len(skipped) > _MAX_NAMES else ""
    notes = [f"Skipped, as not PyTorch traces: {', '.join(skipped[:_MAX_NAMES])}{more}."] if skipped else []
    return traces, mapped, notes


def _store(
    store: Store,
    job: str,
    by_rank: Mapping[int, TraceFile],
    world_size: int,
    dumps: Mapping[int, tuple[Path, str]],
    damage: list[str],
    notes: list[str],
) -> ImportResult:
    created_at, attempt = datetime.now(UTC), f"imported-{secrets.token_hex(4)}"
    capture_id = new_capture_id(created_at)
    capture = capture_in(store, capture_id)
    absent = " ".join(["The folder has no readable trace of this rank.", *damage[:_MAX_NAMES]])
    targets = []
    for rank in range(world_size):
        target = Target(target_id=target_id_for(rank), rank=rank, attempt=attempt, engine="imported")
        targets.append(
            _deliver(capture, target, by_rank[rank])
            if rank in by_rank
            else target.failed(Reason.MISSING_TRACE, absent)
        )
    if dumps:
        try:
            judged = read_dumps(dumps)
            notes += [f"Flight Recorder dumps: {judged.verdict}", *judged.notes]
            capture.write_json(HANG, StoredHang(findings=judged.findings))
        except GroupshotError as error:
            notes.append(f"The Flight Recorder dumps were left out. {error.cause}")
    snapshot = Snapshot(
        capture_id=capture_id,
        created_at=created_at,
        job=job,
        job_uid=attempt,
        attempt=attempt,
        world_size=world_size,
        request=Request(job=job),
        targets=targets,
    )
    return ImportResult(capture, capture.create_json(MANIFEST, build_manifest(snapshot, targets)), notes)


def _deliver(capture: Store, target: Target, trace: TraceFile) -> Target:
    if trace.error:
        reason = (
            Reason.INVALID_TRACE
            if trace.error.offset or trace.path.stat().st_size > 64
            else Reason.EMPTY_TRACE
        )
        return target.failed(reason, f"{trace.name}: {trace.error.cause}")
    if not trace.event_counts:
        return target.failed(Reason.EMPTY_TRACE, f"{trace.name}: The trace holds no events.")
    key = upload_keys(target.target_id).trace
    try:
        with (
            tempfile.NamedTemporaryFile(prefix="groupshot-import-") as packed,
            trace.path.open("rb") as stream,
        ):
            _pack(trace, stream, packed.file)
            packed.seek(0)
            fingerprint = fingerprint_of(packed.file)
            capture.write_file(key, Path(packed.name))
    except OSError as error:
        raise GroupshotError(
            f"Cannot copy {trace.name}: {error.strerror or error}.", "Free some space, or set TMPDIR."
        ) from error
    host = trace.header.get("host_name")
    return msgspec.structs.replace(
        target,
        state=State.DELIVERED,
        node=host if isinstance(host, str) else None,
        trace=StoredFile(key, fingerprint.size, fingerprint.sha256, "application/gzip"),
        event_counts=trace.event_counts,
        recorded=trace.recorded,
        repairs=trace.repairs,
        notes=[f"Imported from {trace.name}."],
    )


def _pack(trace: TraceFile, stream: IO[bytes], sink: IO[bytes]) -> None:
    """A sound gzip file is kept byte for byte. Any other becomes one, so that Perfetto and HTA open it."""
    start = stream.read(2)
    stream.seek(0)
    if start == b"\x1f\x8b" and not trace.repairs:
        shutil.copyfileobj(stream, sink)
        return
    packed: IO[bytes] = igzip.open(sink, "wb", compresslevel=1)  # type: ignore[no-untyped-call]
    with packed:
        if start.startswith(b"{") and not trace.repairs:
            shutil.copyfileobj(stream, packed)
            return
        opening = msgspec.json.format(msgspec.json.encode({**trace.header, "traceEvents": []}), indent=0)
        packed.write(opening.removesuffix(b"]}"))
        for place, block in enumerate(TraceReader(stream).blocks(_Unread)):
            packed.write(b"," + block.json if place else block.json)
        packed.write(b"]}\n")
