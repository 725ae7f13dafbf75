"""A job's `data` section: which files to read, and how."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raymiml.data.align import Schema
from raymiml.data.dataset import Origin
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.options import (
    KEYWORDS,
    Blank,
    Gaps,
    MinusOne,
    ReadOptions,
    UnknownNameError,
    is_label_file,
)
from raymiml.estimators.bounds import Whole

log = logging.getLogger(__name__)

# The others, such as `root`, speak of one file and not of its kind.
_LASTING_KEYWORDS = (
    *("labels", "features", "id", "label_columns"),
    *("separator", "no_label", "minus_one", "blank", "gaps"),
)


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
        options = ReadOptions(schema=schema, training_medians=training_medians)
        given = {key: getattr(self, key) for key in KEYWORDS if getattr(self, key) is not None}
        optional = {key: value for key, value in (if_present or {}).items() if key not in given}
        while True:
            try:
                return reader(path, options.with_keywords(**given, **optional))
            except UnknownNameError as error:
                names = {key: v if isinstance(v, list) else [v] for key, v in optional.items()}
                lacking = [key for key in optional if error.name in names[key]]
                if not lacking:
                    raise
                if lacking[0] == "features":
                    log.info('%s has no "%s", which training used as features.', path, error.name)
                del optional[lacking[0]]

    def lasting_options(self, origin: Origin) -> dict[str, Any]:
        """Give the keywords that a model keeps, so that later files are read as its own were."""
        keywords = {key: getattr(self, key) for key in _LASTING_KEYWORDS}
        if is_label_file(self.labels) or "label file's id" in origin.columns:
            del keywords["labels"]
        return origin.inferred_options | {key: value for key, value in keywords.items() if value}
