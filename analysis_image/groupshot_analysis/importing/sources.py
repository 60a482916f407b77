"""Lists the files in the folders, archives and single files that a user names."""

import contextlib
import fnmatch
import gzip
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from groupshot_analysis.importing.archives import archive_stem, unpack
from groupshot_core.errors import GroupshotError
from groupshot_core.text import MB


@contextlib.contextmanager
def open_sources(paths: Sequence[Path], match: str | None = None) -> Iterator[list[tuple[Path, str]]]:
    """Yields each file with its name. An archive's files exist only inside the `with`."""
    paths = list({os.path.abspath(path): path for path in paths}.values())
    files: dict[str, tuple[Path, str]] = {}
    with tempfile.TemporaryDirectory(prefix="groupshot-import-") as scratch:
        for number, path in enumerate(paths):
            # With several paths, a name must also say which one it is from.
            prefix = f"{_readable(path)}/" if len(paths) > 1 else ""
            if os.path.isfile(path) and archive_stem(path) is not None:
                found = unpack(path, Path(scratch, str(number)), prefix, lambda name: _matches(name, match))
            elif os.path.isfile(path) and prefix:
                found = [(path, _readable(path))]
            else:
                found = [(file, prefix + name) for file, name in list_files(path)]
            files |= {os.path.abspath(file): (file, name) for file, name in found if _matches(name, match)}
        yield _without_unpacked_copies(list(files.values()))


def _without_unpacked_copies(files: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    """Leaves out `trace.json` beside a `trace.json.gz` of the same text, as `gunzip -k` leaves them."""
    by_name = {name: path for path, name in files}
    return [
        (path, name)
        for path, name in files
        if not (name.endswith(".json") and f"{name}.gz" in by_name and _is_copy(path, by_name[f"{name}.gz"]))
    ]


def _is_copy(plain_path: Path, gzip_path: Path) -> bool:
    if not (plain_path.is_file() and gzip_path.is_file()):
        return False
    try:
        with plain_path.open("rb") as plain, gzip.open(gzip_path) as packed:
            while (block := plain.read(MB)) == packed.read(MB):
                if not block:
                    return True
    except (OSError, EOFError, zlib.error):
        pass  # both stay, and reading them as traces says what is wrong
    return False


def default_job_name(paths: Sequence[Path]) -> str:
    """Returns the name of the one path, or of the folder that holds them all."""
    common = Path(os.path.commonpath([path.resolve() for path in paths]))
    return _readable(archive_stem(common) or common.name).strip() or "imported"


def list_files(source: Path, match: str | None = None) -> list[tuple[Path, str]]:
    """Returns each file under `source`, or that one file, with its name. Hidden files are skipped."""
    if os.path.isfile(source):
        named = [(source, _readable(source.name))]
    elif os.path.isdir(source):
        paths = sorted(_walk(source), key=lambda path: path.parts)
        named = [(path, _readable(path.relative_to(source))) for path in paths]
    else:
        raise GroupshotError(
            f"There is no folder or file {_readable(source)}.", "Name the folder that holds the traces."
        )
    return [(path, name) for path, name in named if _matches(name, match)]


def _walk(root: Path) -> Iterator[Path]:
    """Follows links to folders, but last, so that `latest -> iteration_20` is known by its real name."""
    real_root, seen = root.resolve(), set[Path]()
    folders = deque([root])
    while folders:
        folder = folders.popleft()
        real = folder.resolve()
        if real in seen or real in real_root.parents:  # a link upwards would bring in every other run
            continue
        seen.add(real)
        try:
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise GroupshotError(
                f"Cannot read {_readable(folder)}: {error.strerror}.", "Check its permissions."
            ) from error
        for path in entries:
            if not os.path.isdir(path):
                yield path
            elif path.is_symlink():
                folders.append(path)
            else:
                folders.appendleft(path)


def _matches(name: str, match: str | None) -> bool:
    return match is None or any(fnmatch.fnmatchcase(text, match) for text in (name, PurePosixPath(name).name))


def _readable(path: Path | str) -> str:
    return os.fsencode(path).decode(errors="replace")
