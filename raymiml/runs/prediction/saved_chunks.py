"""Keep the tables of each chunk that `predict` has finished, so that `--resume` goes on from there.

They lie in a hidden folder beside the output, until all outputs are written. A chunk's name is a
digest of the settings and of its samples, so one that is found is right, whatever else has changed.
"""

import io
import json
import logging
import os
import re
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.kinds.base import digest
from raymiml.storage.documents import parse_json
from raymiml.storage.location import RECEIPT_ENDING, Location
from raymiml.storage.prefetch import map_on_threads
from raymiml.storage.tables import table_without_credentials

log = logging.getLogger(__name__)

_SETTINGS = "settings.json"
_OWN_FILE = re.compile(rf"\.?([0-9a-f]{{64}}\.zip|{_SETTINGS})(\.\w+\.part)?")
_N_THREADS, _QUICK_SECONDS = 16, 10

Tables = dict[str, pa.Table]


@dataclass(frozen=True)
class SavedChunks:
    """The chunks of one output.

    settings: a digest of each thing that the tables depend on, by its name in a message.
    may_reuse: whether the chunks of an earlier attempt count.
    """

    folder: Location
    settings: Mapping[str, str]
    may_reuse: bool

    @classmethod
    @contextmanager
    def beside(cls, output: Location, settings: Mapping[str, Any], resume: bool) -> Iterator[Self]:
        """Keep chunks during a block. They stay if it raises, unless that is a quick refusal."""
        digests = {name: digest([], value) for name, value in settings.items()}
        saved = cls(output.parent / f".{output.name}.unfinished{RECEIPT_ENDING}", digests, resume)
        is_new, started = not (saved.folder / _SETTINGS).is_file(), time.monotonic()
        if not is_new:
            saved._compare_with_earlier(output)
        (saved.folder / _SETTINGS).write(json.dumps(digests))
        try:
            yield saved
        except Exception:
            if is_new and time.monotonic() - started < _QUICK_SECONDS:
                saved._remove()
            raise
        saved._remove()

    def _compare_with_earlier(self, output: Location) -> None:
        earlier = parse_json((file := self.folder / _SETTINGS).read_bytes(), file)
        changed = [name for name, own in self.settings.items() if earlier.get(name) != own]
        if changed and self.may_reuse:
            raise InputError(
                f"{output}: this prediction began with other {listing(changed)}. Repeat the "
                "command as it was, or leave out --resume to start again."
            )
        if not (changed or self.may_reuse):
            log.info("%s was begun before. To go on from there, stop and add --resume.", output)

    def key(self, samples: LabeledData) -> str:
        """Name a chunk. A file is known by its size and time, since reading it again takes long."""
        kind = kind_of(samples)
        versions = [*map_on_threads(_version, kind.files(samples.X) * kind.is_file, _N_THREADS)]
        problems = list(samples.origin.problems or ())
        return digest(
            [], [self.settings, samples.ids, kind.fingerprint(samples.X), versions, problems]
        )

    def find(self, key: str) -> Tables | None:
        """Give an earlier attempt's tables, unless they are missing or damaged."""
        with suppress(FileNotFoundError, InputError, zipfile.BadZipFile):
            return self.read(key) if self.may_reuse else None
        return None

    def read(self, key: str) -> Tables:
        with zipfile.ZipFile(io.BytesIO((self.folder / f"{key}.zip").read_bytes())) as file:
            return {
                name: pa.ipc.open_stream(file.read(name)).read_all() for name in file.namelist()
            }

    def write(self, key: str, tables: Tables) -> None:
        with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
            for name, table in tables.items():
                with pa.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
                    writer.write_table(table_without_credentials(table))
                file.writestr(name, stream.getvalue())
        (self.folder / f"{key}.zip").write(content.getvalue())

    def _remove(self) -> None:
        # Credentials that may write need not allow deleting.
        with suppress(OSError, InputError):
            for entry in self.folder.entries():
                if _OWN_FILE.fullmatch(entry.base_name):
                    (self.folder / entry.base_name).delete()
            if self.folder.is_local:
                os.rmdir(self.folder.path)


def _version(file: str) -> tuple[str, int | None, int | None] | None:
    with suppress(OSError, InputError):
        info = (place := Location.of(file)).filesystem.get_file_info(place.path)
        return place.path, info.size, info.mtime_ns
    return None
