"""Summarise a comparison's scores as means, differences and significance tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation.intervals import (
    LEVEL,
    Intervals,
    StandardError,
    Values,
    bootstrap_error,
    corrected_resampled_error,
    defined,
    difference_margin,
    holm,
    interval_around,
)
from raymiml.evaluation.metrics import LOWER_IS_BETTER, METRICS, Scores
from raymiml.storage.documents import parquet_table
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table

_SCORES, _DRAWS = "scores.parquet", "draws.parquet"
_NO_ERROR = StandardError(0, 1)


class ComparisonRow(NamedTuple):
    """A row of comparison.csv.

    `difference` is this model's score less that of the job's own, and the last two are the ends of
    its interval, which leaves out 0 just if the verdict is clear.
    """

    model: str
    metric: str
    mean: float | None
    deviation: float | None
    difference: float | None = None
    p_value: float | None = None
    verdict: str | None = None
    difference_low: float | None = None
    difference_high: float | None = None

    @property
    def mean_and_deviation(self) -> str | None:
        if self.mean is None:
            return None
        # "± 0.000" would read as certainty.
        deviation = f" ± {self.deviation:.3f}" if round(self.deviation or 0, 3) else ""
        return f"{self.mean:.3f}{deviation}"


Records = Mapping[str, Sequence[Scores]]


@dataclass(frozen=True)
class ComparisonResults:
    """Each model's scores on each split of a comparison, and the tests between them.

    scores: per model, a record per split. The job's own model comes first.
    n_units: the number of samples or groups whose luck the scores share.
    test_ratio: a test part's size over the rest's, or None if all splits have one test file.
    draws: with such a file, a record per bootstrap draw from it.
    """

    scores: Records
    n_units: int
    test_ratio: float | None = None
    draws: Records | None = None

    @property
    def reference(self) -> str:
        """The name of the job's own model, which the others are tested against."""
        return next(iter(self.scores))

    @property
    def test_name(self) -> str:
        if self.draws:
            return "a paired bootstrap of the test file"
        return "a paired t-test, corrected for overlapping training sets"

    @property
    def _resamples(self) -> Records:
        return self.draws or self.scores

    def values(self, model: str, metric: str) -> list[float | None]:
        return [scores[metric] for scores in self.scores[model]]

    def intervals(self, pooled: Evaluation) -> Intervals:
        """Compute the intervals of the reference model, whose predictions are `pooled`.

        Those of the pooled scores cover the luck of the samples. Each is widened to hold that of
        the mean over the splits, which adds the luck of training.
        """
        intervals, n_trials = dict(pooled.intervals), pooled.jackknife.n_trials(pooled.scorer)
        for metric in METRICS:
            mean = _mean_and_deviation(self.values(self.reference, metric))[0]
            error = self._standard_error([row[metric] for row in self._resamples[self.reference]])
            if (ends := intervals[metric]) and mean is not None:
                low, high = interval_around(mean, mean, error or _NO_ERROR, n_trials[metric])
                intervals[metric] = min(ends[0], low), max(ends[1], high)
        return intervals

    def rows_for(self, metric: str) -> list[ComparisonRow]:
        """Summarise one metric, with a row per model."""
        rows, errors, p_values = [], [], []
        for model in self.scores:
            difference = _mean_and_deviation(self._differences(self.scores, model, metric))[0]
            error = self._standard_error(self._differences(self._resamples, model, metric))
            summary = _mean_and_deviation(self.values(model, metric))
            rows.append(ComparisonRow(model, metric, *summary, difference))
            errors.append(error)
            p_values.append(error.p_value(difference) if error and difference is not None else None)
        return list(map(_with_test, rows, errors, p_values, holm(p_values)))

    def _differences(self, records: Records, model: str, metric: str) -> list[float]:
        if model == self.reference:
            return []
        pairs = zip(records[self.reference], records[model], strict=True)
        values = ((ours[metric], theirs[metric]) for ours, theirs in pairs)
        return [theirs - ours for ours, theirs in values if ours is not None and theirs is not None]

    def _standard_error(self, values: Values) -> StandardError | None:
        if self.test_ratio is None:
            return bootstrap_error(values, self.n_units)
        return corrected_resampled_error(values, self.test_ratio, self.n_units)

    def by_model(self, metrics: Sequence[str]) -> dict[str, tuple[ComparisonRow, ...]]:
        return dict(zip(self.scores, zip(*map(self.rows_for, metrics), strict=True), strict=True))

    def write(self, folder: Location) -> None:
        facts = {"n_units": self.n_units, "test_ratio": self.test_ratio}
        if self.draws:
            write_table(folder / _DRAWS, _to_table(self.draws, "draw", {}))
        rows = [row._asdict() for own in self.by_model(METRICS).values() for row in own]
        write_table(folder / "comparison.csv", pa.Table.from_pylist(rows))
        write_table(folder / _SCORES, _to_table(self.scores, "split", facts))

    @classmethod
    def read(cls, folder: Location) -> "ComparisonResults":
        try:
            table = parquet_table(folder / _SCORES)
            n_units, ratio = (table[name][0].as_py() for name in ("n_units", "test_ratio"))
            draws = _from_table(parquet_table(folder / _DRAWS)) if ratio is None else None
            return cls(_from_table(table), int(n_units), ratio, draws)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{folder}: its scores are damaged. Delete {_SCORES} and resume."
            ) from error


def _to_table(records: Records, key: str, facts: Mapping[str, float | None]) -> pa.Table:
    rows = [
        {"model": model, key: number, **scores, **facts}
        for model, own in records.items()
        for number, scores in enumerate(own, start=1)
    ]
    numbers = dict.fromkeys((*METRICS, *facts), pa.float64())
    return pa.Table.from_pylist(rows, pa.schema({"model": "str", key: "int64"} | numbers))


def _from_table(table: pa.Table) -> Records:
    records: dict[str, list[Scores]] = {}
    for row in table.to_pylist():
        records.setdefault(row["model"], []).append({name: row[name] for name in METRICS})
    return records


def _mean_and_deviation(values: Values) -> tuple[float | None, float | None]:
    known = defined(values)
    mean = float(known.mean()) if len(known) else None
    return mean, float(known.std(ddof=1)) if len(known) > 1 else None


def _with_test(
    row: ComparisonRow, error: StandardError | None, p: float | None, adjusted: float | None
) -> ComparisonRow:
    """Fill in the verdict, and an interval that allows for as many rivals as Holm's rule did."""
    if (difference := row.difference) is None or p is None or adjusted is None:
        return row
    verdict = "better" if (difference < 0) == (row.metric in LOWER_IS_BETTER) else "worse"
    row = row._replace(p_value=adjusted, verdict=verdict if adjusted < LEVEL else "unclear")
    if (margin := difference_margin(difference, error, adjusted / p if p else 1)) is None:
        return row
    low, high = max(-1.0, difference - margin), min(1.0, difference + margin)
    return row._replace(difference_low=low, difference_high=high)
