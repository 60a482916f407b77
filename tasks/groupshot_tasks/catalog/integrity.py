"""Checks a capture's stored files against what its manifest or receipts say, and copies a capture."""

import io
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import msgspec

from groupshot_core.errors import GroupshotError
from groupshot_core.formats.layout import MANIFEST, read_manifest
from groupshot_core.formats.manifest import Manifest
from groupshot_core.formats.quality import CheckResult, QualityReport, TraceIdentity, check_manifest
from groupshot_core.formats.request import MAX_WORLD_SIZE
from groupshot_core.formats.target import Target
from groupshot_core.store import Fingerprint, Store
from groupshot_core.store.folder import FolderStore
from groupshot_core.traces import TraceError, TraceReader

_HEADER_BLOCK_BYTES = 16 << 10
_START_BYTES = 32 << 10  # compressed; it holds any usual header


class _Distributed(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, le=MAX_WORLD_SIZE)]


class _Stamp(msgspec.Struct):
    capture_id: Annotated[str, msgspec.Meta(max_length=128)]
    worker_id: Annotated[str, msgspec.Meta(max_length=128)]


class _Header(msgspec.Struct):
    distributed: _Distributed = msgspec.field(name="distributedInfo")  # torch's, in a distributed job
    groupshot: _Stamp


def read_identities(
    capture: Store, targets: Iterable[Target], stored: Mapping[str, Fingerprint | None]
) -> dict[str, TraceIdentity]:
    """Returns what each stored trace's header says, by URI. It reads only the start of each file.

    Imported traces carry no identity. Those that differ from their receipts are left to the checksum.
    """

    def read(uri: str) -> TraceIdentity:
        try:
            header = msgspec.convert(_read_header(capture, uri), _Header)
        except (TraceError, msgspec.ValidationError):
            return TraceIdentity()
        return TraceIdentity(header.groupshot.capture_id, header.distributed.rank, header.groupshot.worker_id)

    traces = [target.trace for target in targets if target.trace and target.engine != "imported"]
    uris = [trace.uri for trace in traces if stored.get(trace.uri) == (trace.size, trace.sha256)]
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(uris, pool.map(read, uris), strict=True))


def _read_header(capture: Store, uri: str) -> dict[str, Any]:
    try:
        return TraceReader(io.BytesIO(capture.read_start(uri, _START_BYTES)), _HEADER_BLOCK_BYTES).header
    except TraceError:  # the header is longer, as that of a job with many process groups may be
        with capture.open(uri) as stream:
            return TraceReader(stream, _HEADER_BLOCK_BYTES).header


def check_capture(capture: Store, manifest: Manifest) -> QualityReport:
    """Reads back every file that the manifest names, and runs the quality suite on what is there."""
    uris = [file.uri for target in manifest.delivered for file in target.files]
    with ThreadPoolExecutor(8) as pool:
        stored = dict(zip(uris, pool.map(capture.fingerprint, uris), strict=True))

    def check_side_files(field: str, what: str) -> CheckResult:
        files = {target.target_id: file for target in manifest.delivered if (file := getattr(target, field))}
        damaged = {
            target_id: f"has {file.uri} changed or missing"
            for target_id, file in files.items()
            if stored[file.uri] != (file.size, file.sha256)
        }
        return CheckResult(field, f"{what} match too", not damaged, damaged, None if files else "not run")

    return QualityReport.of(
        [
            *check_manifest(manifest, stored, read_identities(capture, manifest.delivered, stored)).checks,
            check_side_files("flight_recorder", "the Flight Recorder dumps"),
            check_side_files("records", "the always-on records"),
        ]
    )


def download_capture(capture: Store, folder: Path) -> FolderStore:
    """Copies a capture. The manifest comes last, after a check, so a folder that has one is whole."""
    manifest, manifest_bytes = read_manifest(capture), capture.read(MANIFEST)
    copy = FolderStore(folder.absolute())
    if copy.exists(MANIFEST) and copy.read(MANIFEST) != manifest_bytes:
        raise GroupshotError(f"{folder} holds another capture.", "Choose an empty folder.")
    for key in list(capture.keys()):
        if key != MANIFEST and not key.startswith("stages/"):
            with capture.open(key) as source:
                copy.write_stream(key, source)
    problems = check_capture(copy, manifest).problems() if manifest.delivered else []
    if problems:
        raise GroupshotError(
            f"The capture is damaged: {'; '.join(problems[:4])}.", "Restore it, or capture again."
        )
    copy.write(MANIFEST, manifest_bytes)
    return copy
