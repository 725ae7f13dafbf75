"""Keep a second run out of a run's folder, in a way that a killed run does not outlast."""

import errno
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

import filelock

from raymiml.core.errors import InputError, RunError
from raymiml.core.executor import fork_safe_lock
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

LOCK_NAME = ".lock"

_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0
_POLL_SECONDS = 1.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

# A child that is forked during a renewal could inherit a locked mutex of the storage client.
_renewing = fork_safe_lock()

# Raises a `RunError` if another run has taken the folder over.
Confirm = Callable[[], None]


class FolderInUseError(InputError):
    """Another run holds the folder."""

    @classmethod
    def of(cls, folder: Location) -> Self:
        remedy = "Name a new one, or wait for that run to end."
        return cls(f"{folder}: another run is using this folder. {remedy}")


@contextmanager
def hold_folder(folder: Location) -> Iterator[Confirm]:
    """Hold a folder for the length of a block, or raise `FolderInUseError`.

    filelock closes the descriptor in forked children, such as a DataLoader's workers, and does
    not accept a lock on a file that its last holder has removed.
    """
    with ExitStack() as stack:
        if folder.is_local:
            file = Path(folder.path, LOCK_NAME)
            new_folders = [path for path in file.parents if not path.exists()]
            folder.make_dir()
            try:
                stack.enter_context(filelock.FileLock(file, blocking=False, fallback_to_soft=False))
            except filelock.Timeout:
                raise FolderInUseError.of(folder) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            else:
                # Before the lock is released, since the next holder's file has to stay.
                stack.callback(_remove, file, new_folders)
                yield lambda: None
                return
        yield stack.enter_context(_hold_lease(folder))


def _remove(file: Path, new_folders: list[Path]) -> None:
    """Remove the lock file, and the folders that were made for it if they hold nothing else."""
    with suppress(OSError):
        file.unlink()
        for path in new_folders:
            path.rmdir()


@contextmanager
def _hold_lease(folder: Location) -> Iterator[Confirm]:
    """Keep rewriting a file with this run's token, on storage that has no locks.

    A file that stays unchanged for `_EXPIRY_SECONDS` is that of a killed run. The newcomer times
    this itself, so the machines' clocks need not agree. An empty file is free.
    """
    file, token, ended = folder / LOCK_NAME, uuid.uuid4().hex.encode(), threading.Event()

    def read() -> bytes:
        return file.read_bytes() if file.is_file() else b""

    def renew() -> None:
        for number in count(1):
            if ended.wait(_RENEW_SECONDS):
                return
            with _renewing, suppress(OSError, InputError):
                if is_lost():
                    return
                file.write(b"%s %d" % (token, number))

    def is_lost() -> bool:
        # A file that is missing or cannot be read is no sign of another run.
        with suppress(OSError, InputError):
            return not file.read_bytes().startswith(token)
        return False

    def confirm() -> None:
        if is_lost():
            raise RunError(f"{folder}: another run has taken this folder over, so this one stops.")

    if seen := read():
        log.info("Waiting up to %d s to see if another run still uses %s.", _EXPIRY_SECONDS, folder)
    deadline = time.monotonic() + _EXPIRY_SECONDS
    while seen and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        before, seen = seen, read()
        if seen and seen != before:
            raise FolderInUseError.of(folder)
    file.write(token)
    # Of runs that found the folder free at the same time, the last to write keeps it.
    time.sleep(_POLL_SECONDS)
    if not read().startswith(token):
        raise FolderInUseError.of(folder)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield confirm
    finally:
        ended.set()
        renewer.join()
        with suppress(OSError, InputError):
            if read().startswith(token):
                file.write("")
