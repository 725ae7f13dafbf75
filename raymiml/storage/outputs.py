"""The rule for a command's outputs: each replaces only an empty file, or the command's own.

A name or a header cannot tell an earlier output from a user's table that looks like one, nor from
an output that has been edited since. So a hidden receipt beside each output holds its checksum.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raymiml.core.errors import InputError
from raymiml.storage.location import RECEIPT_ENDING, Location, PathLike, Sink, as_bytes


def refuse_replacing(
    targets: Iterable[Location], inputs: Iterable[PathLike | Location], what: str, remedy: str
) -> None:
    """Raise if one of `targets` is among the command's `inputs`, directly or through links."""
    existing = {target.identity(): target for target in targets if target.is_file()}
    for source in map(Location.of, inputs) if existing else ():
        if target := existing.get(source.identity()):
            alias = "" if str(source) == str(target) else f" ({source})"
            raise InputError(f"{target}: this is {what}{alias}, and would be replaced. {remedy}")


@dataclass(frozen=True, repr=False)
class Output(Location):
    """A file that the command `verb` is to write."""

    verb: str

    @classmethod
    def checked(cls, path: PathLike | Location, verb: str) -> "Output":
        """Make an output, and refuse it before any work is done if it may not be replaced."""
        file = Location.of(path)
        output = cls(file.filesystem, file.path, file.shown, verb)
        output.require_replaceable()
        return output

    def require_replaceable(self) -> None:
        if not self.size():
            return
        if not self._receipt.is_file():
            problem = f"`raymiml {self.verb}` did not write this file"
        elif self._receipt.read_bytes() != self._receipt_for(self._checksum()):
            problem = f"this file has changed since `raymiml {self.verb}` wrote it"
        else:
            return
        raise InputError(
            f"{self}: {problem}, so it is not replaced. Name another file, or delete this one."
        )

    @contextmanager
    def writing(self) -> Iterator[Sink]:
        with super().writing() as sink:
            yield sink
            # The block may have worked for hours.
            self.require_replaceable()
        self._receipt.write(self._receipt_for(sink.checksum.hexdigest()))

    def write(self, content: bytes | str) -> None:
        with self.writing() as sink:
            sink.write(as_bytes(content))

    @property
    def _receipt(self) -> Location:
        return self.parent / f".{self.name}{RECEIPT_ENDING}"

    def _receipt_for(self, checksum: str) -> bytes:
        return f"raymiml {self.verb} wrote sha256:{checksum}\n".encode()

    def _checksum(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
