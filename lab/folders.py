"""A command writes only into a folder that is new, empty or its own, and replaces a result only with a whole one.

A hidden file marks a folder as a command's own. Its first line names the command, and any others the files it wrote.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from data.errors import UserError
from data.files import write_text

MARKER = ".nanopos"
# A folder that has lost its marker, or is older than markers, is known by one of these files and a word in it.
SIGNS = {
    "train": {"config.json": b'"code_hash"', "ckpt.pt": b"model_config"},
    "eval": {"eval.json": b'"weights"', "comparison.json": b'"weights"'},
    "ablate": {"study.json": b'"wandb_id"', "runs/*seed=*-????????/config.json": b'"code_hash"'},
    "export": {"modeling_nanopos.py": b"Nanopos"},
}


def read_marker(folder: Path) -> list[str]:
    path = folder / MARKER
    return path.read_text("utf-8").splitlines() if path.is_file() else []


def is_own(folder: Path, command: str) -> bool:
    for pattern, word in SIGNS[command].items():
        for path in filter(Path.is_file, folder.glob(pattern)):
            with path.open("rb") as file:
                if word in file.read(2**20):
                    return True
    return read_marker(folder)[:1] == [command]


def check_folder(folder: Path, command: str) -> None:
    """Refuse a folder that the command may not write to. Hidden files do not count, nor eval.py's own subfolders."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose another --out_dir.")
    # The files are listed before the marker is read, since another shard of a study may be writing both now.
    paths = sorted(folder.glob("[!.]*"))
    if is_own(folder, command):
        return
    for path in paths:
        if not (command == "eval" and is_own(path, command)):
            raise UserError(f"{folder} holds other files, such as {path.name}. Choose a new or empty --out_dir.")


def mark(folder: Path, command: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not read_marker(folder):
        (folder / MARKER).write_text(f"{command}\n")


@contextmanager
def owning(folder: Path, command: str) -> Iterator[None]:
    """Check the folder, and be its one writer. The system drops the lock when its process dies."""
    check_folder(folder, command)
    is_new = not folder.exists()
    mark(folder, command)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise UserError(f"{folder} is in use by another process. Wait for it, or choose another --out_dir.") from None
    try:
        yield
    finally:
        if set(os.listdir(folder)) <= {".lock", MARKER}:  # a refused command leaves nothing behind
            (folder / MARKER).unlink(missing_ok=True)
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
        lock.release()


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write in. Once all is written, its files replace those of the last such call.

    The caller must have marked and locked `folder`.
    """
    draft = folder / ".draft"
    shutil.rmtree(draft, ignore_errors=True)  # a process that was killed may have left one
    draft.mkdir()
    try:
        yield draft
        command, *old_names = read_marker(folder)
        names = [path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]
        for name in set(names) - set(old_names):
            if old_names and (folder / name).exists():
                raise UserError(f"{folder / name} is in the way of a new result. Move it, and run the command again.")
        # The marker lists old and new files, in case the moves are interrupted.
        write_text(folder / MARKER, "\n".join([command, *old_names, *names]))
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
        for name in set(old_names) - set(names):
            if (folder / name).resolve().is_relative_to(folder.resolve()):  # the marker may come from someone else
                (folder / name).unlink(missing_ok=True)
        write_text(folder / MARKER, "\n".join([command, *sorted(names)]))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
