"""A job's `data` section: which files to read, and how."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raymiml.core.errors import InputError
from raymiml.core.executor import SerialExecutor
from raymiml.data.align import Schema
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.gaps import feature_medians
from raymiml.data.groups import grouped_by
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.in_memory import MEMORY_PREFIX, held, own_copy
from raymiml.data.readers.options import (
    KEYWORDS,
    NO_ANNOTATOR,
    Blank,
    Gaps,
    MinusOne,
    ReadOptions,
    UnknownNameError,
    is_label_file,
    silenced,
)
from raymiml.estimators.settings import Whole

log = logging.getLogger(__name__)

# The others speak of one file and not of its kind, and `labels` may do either.
_LASTING_KEYWORDS = [key for key in KEYWORDS if key not in ("labels", "root", "header", "sheet")]
# With these, a doubt about its cells does not hide that a file has labels.
_ANY_CELLS = {"blank": "unchecked", "minus_one": "unchecked"}


@dataclass(frozen=True)
class DataSection:
    """The files of a job, the reader's keywords, and which samples to keep."""

    train: str | None = None
    validation: str | None = None
    test: str | None = None
    labels: str | list[str] | None = None
    features: str | list[str] | None = None
    id: str | None = None
    group: str | None = None
    min_labels: Whole = 0
    subsample: Annotated[float, Field(gt=0, le=1)] = 1.0
    root: str | None = None
    label_columns: str | list[str] | None = None
    header: bool | None = None
    sheet: str | None = None
    separator: str | None = None
    no_label: str | list[str] | None = None
    minus_one: MinusOne | None = None
    blank: Blank | None = None
    gaps: Gaps | None = None
    annotator: str | None = None
    trusted: str | list[str] | None = None
    text: str | None = None

    @property
    def trusted_paths(self) -> list[str]:
        return [self.trusted] if isinstance(self.trusted, str) else list(self.trusted or ())

    @property
    def is_in_memory(self) -> bool:
        """Whether some of the data is, so that no command can repeat the job."""
        paths = self.train, self.validation, self.test, *self.trusted_paths
        return any(path.startswith(MEMORY_PREFIX) for path in paths if path)

    def read(
        self,
        path: str,
        if_present: dict[str, Any] | None = None,
        schema: Schema | None = None,
        reader: Callable[[str, ReadOptions], Any] = read_with,
        training_medians: Callable[[], np.ndarray] | None = None,
    ) -> Any:
        """Read a file with this section's keywords.

        if_present: keywords to use where none is set, if the file has what they name.
        schema: what training read, whose names pick out the features and the labels.
        """
        if self.annotator not in (None, "", NO_ANNOTATOR) and self.train:
            return self._read_among_votes(path, if_present or {}, schema, reader, training_medians)
        options = ReadOptions(schema=schema, training_medians=training_medians)
        given = {key: getattr(self, key) for key in KEYWORDS if getattr(self, key) is not None}
        optional = {key: value for key, value in (if_present or {}).items() if key not in given}
        while True:
            try:
                return _read_source(reader, path, options.with_keywords(**given, **optional))
            except UnknownNameError as error:
                names = {key: v if isinstance(v, list) else [v] for key, v in optional.items()}
                lacking = [key for key in optional if error.name in names[key]]
                if not lacking:
                    raise
                if lacking[0] == "features":
                    log.info('%s has no "%s", which training used as features.', path, error.name)
                del optional[lacking[0]]

    def read_like(
        self,
        path: str,
        train: LabeledData,
        if_present: dict[str, Any],
        reader: Callable[[str, ReadOptions], Any] = read_with,
    ) -> LabeledData:
        """Read a further file, with the names, medians and groups of the training file."""
        medians = partial(feature_medians, train.X, SerialExecutor())
        data: LabeledData = self.read(path, if_present, Schema.of(train), reader, medians)
        role = train.origin.group_role
        return grouped_by(data, role) if role and role in data.origin.split_columns else data

    def _read_among_votes(
        self, path: str, if_present: dict[str, Any], schema: Schema | None, *rest: Any
    ) -> Any:
        """Read one of a job's files, of which some may hold votes and others plain labels.

        A held-out file that has labels of its own is scored on those, and not on a file of votes.
        """
        alone = replace(self, train=None)
        if schema is None:
            try:
                return alone.read(path, if_present, None, *rest)
            except UnknownNameError as error:
                if error.name != self.annotator or not (self.trusted or self._has_held_out_votes()):
                    raise
            return replace(alone, annotator=None).read(path, if_present, None, *rest)
        optional = if_present | {"annotator": self.annotator}
        plain = replace(alone, annotator=None, labels=None, label_columns=None)
        if not is_label_file(self.labels):
            optional["labels"] = self.labels or self.label_columns
            return plain.read(path, optional, schema, *rest)
        with suppress(InputError), silenced():
            own = plain.read(path, _ANY_CELLS | optional, schema, *rest).label_names
            if not set(own or ()).isdisjoint(schema.label_names):
                alone = plain
        return replace(alone, annotator=None).read(path, optional, schema, *rest)

    def _has_held_out_votes(self) -> bool:
        for path in filter(None, (self.validation, self.test)):
            with suppress(InputError), silenced():
                return bool(replace(self, train=None).read(path, _ANY_CELLS))
        return False

    def column_keywords(self, names: Iterable[str]) -> dict[str, Any]:
        """Give those of these keywords that are set, but for `labels` that name a file."""
        keys = (key for key in names if key != "labels" or not is_label_file(self.labels))
        return {key: value for key in keys if (value := getattr(self, key))}

    def lasting_options(self, origin: Origin) -> dict[str, Any]:
        """Give the keywords that a model keeps, so that later files are read as its own were."""
        labels = () if "label file's id" in origin.columns else ("labels",)
        return origin.inferred_options | self.column_keywords([*labels, *_LASTING_KEYWORDS])


def _read_source(reader: Callable[[Any, ReadOptions], Any], path: str, options: ReadOptions) -> Any:
    if (source := held(path)) is None:
        return reader(path, options)
    if isinstance(source, LabeledData):
        return own_copy(source, path, options)
    return reader(source, replace(options, table_name=path))
