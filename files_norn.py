"""The one way to put a file or a folder in place: under a lock, whole or not at all. Imports nothing heavy."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

PATIENCE = 30  # seconds that a write waits for another to the same place
KEYSTONE = "config.json"  # leaves a folder first and enters it last, so that a mixture of two models never loads


@contextmanager
def locked(path: str | os.PathLike, patience: float = 0) -> Iterator[Path]:
    """Keeps other processes and threads from writing `path`, and clears what a killed one left. Yields the real path.

    The thread that holds the lock may take it again, so it can hold it for a whole run and write many times.
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"could not write {path}: there is no folder {path.parent}")
    lock = FileLock(_beside(path, "lock"), is_singleton=True)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise BlockingIOError(f"{path} is in use by another Norn command; let that one finish") from None
    outermost = lock.lock_counter == 1
    try:
        if outermost:
            _clear_up(path)
        yield path
    finally:
        if outermost:
            with suppress(OSError):  # while it is held: filelock notices a file that went as it waited
                os.unlink(lock.lock_file)
        lock.release()


@contextmanager
def staged_file(path: str | os.PathLike) -> Iterator[Path]:
    """Yields a place to write, which takes the place of `path` if the block ends without an error."""
    with _staging(path) as (path, scratch):
        yield (partial := scratch / f"partial{path.suffix}")
        _flush(partial)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


@contextmanager
def staged_folder(path: str | os.PathLike, replaced: Callable[[Path], Iterable[str]]) -> Iterator[Path]:
    """Yields an empty folder, whose files take the place of `replaced(path)` if the block ends without an error.

    Everything else in `path` stays, under a numbered name if a new file needs its own.
    """
    with _staging(path) as (path, scratch):
        (new := scratch / "new").mkdir()
        yield new
        names = files_in(new)
        for name in names:
            _flush(new / name)
        if not path.exists():
            new.rename(path)
            return
        _move(sorted(replaced(path), key=KEYSTONE.__ne__), path, scratch / "old")
        for name in names:
            if os.path.lexists(path / name):
                free = (kept for number in count(1) if not os.path.lexists(kept := path / f"{name}.{number}"))
                (path / name).rename(next(free))
        new.rename(scratch / "ready")  # from here on, clearing up finishes the change and does not undo it


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not _is_folder(path))


@contextmanager
def _staging(path: str | os.PathLike) -> Iterator[tuple[Path, Path]]:
    with locked(path, PATIENCE) as path:
        (scratch := _beside(path, "partial")).mkdir(mode=0o700)
        try:
            yield path, scratch
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # these name no file
                raise OSError(f"could not write {path}: {error.strerror}") from error
            raise
        finally:
            _clear_up(path)


def _clear_up(path: Path) -> None:
    if not (scratch := _beside(path, "partial")).exists():
        return
    source = scratch / ("ready" if (scratch / "ready").exists() else "old")
    if path.is_dir():
        absent = [name for name in files_in(source) if not os.path.lexists(path / name)]
        _move(sorted(absent, key=KEYSTONE.__eq__), source, path)
    shutil.rmtree(scratch / "old", ignore_errors=True)  # before "ready", or a second crash would bring it back
    shutil.rmtree(scratch)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, target / name)


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.norn-{purpose}")


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
