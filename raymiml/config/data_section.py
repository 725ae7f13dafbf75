"""A job's `data` section: which files to read, and how."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from raymiml.data.align import Schema
from raymiml.data.readers.dispatch import is_label_file, read_options, read_with
from raymiml.data.readers.options import ReadOptions, UnknownNameError
from raymiml.estimators.bounds import Whole

log = logging.getLogger(__name__)

_KEYWORDS = ("labels", "features", "id", "group")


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

    def read(
        self,
        path: str,
        if_present: dict[str, Any] | None = None,
        schema: Schema | None = None,
        reader: Callable[[str, ReadOptions], Any] = read_with,
    ) -> Any:
        """Read a file with this section's keywords.

        if_present: keywords to use where none is set, if the file has what they name.
        schema: what training read, whose names pick out the features and the labels.
        """
        expected: dict[str, Any] = {"expected_features": (schema and schema.feature_names) or ()}
        expected["expected_labels"] = schema.label_names if schema else ()
        given = {key: getattr(self, key) for key in _KEYWORDS if getattr(self, key) is not None}
        optional = {key: value for key, value in (if_present or {}).items() if key not in given}
        while True:
            try:
                return reader(path, replace(read_options(**given, **optional), **expected))
            except UnknownNameError as error:
                names = {key: [v] if isinstance(v, str) else v for key, v in optional.items()}
                lacking = [key for key in optional if error.name in names[key]]
                if not lacking:
                    raise
                if lacking[0] == "features":
                    log.info('%s has no "%s", which training used as features.', path, error.name)
                del optional[lacking[0]]

    def lasting_options(self) -> dict[str, Any]:
        """Give the keywords that a model keeps, so that later files are read as its own were."""
        keywords = {"labels": self.labels, "features": self.features, "id": self.id}
        return {key: value for key, value in keywords.items() if value and not is_label_file(value)}
