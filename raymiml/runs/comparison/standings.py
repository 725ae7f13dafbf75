"""From each model's scores on each split to means, differences and tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from raymiml import uncertainty
from raymiml.data.parquet import parquet_table
from raymiml.errors import InputError
from raymiml.metrics import LOWER_IS_BETTER, METRICS, Scores
from raymiml.storage.location import Location


class Standing(NamedTuple):
    """A row of comparison.csv. `difference` is this model's score less that of the job's own."""

    model: str
    metric: str
    mean: float | None
    deviation: float | None
    difference: float | None
    p_value: float | None
    verdict: str | None

    @property
    def spread(self) -> str | None:
        if self.mean is None:
            return None
        return f"{self.mean:.3f}" + ("" if self.deviation is None else f" ± {self.deviation:.3f}")


@dataclass(frozen=True)
class Standings:
    """scores: per model, the job's own first, a record per split. test_ratio: a test part's size
    over the rest's, or None if all splits have the same one, which allows no test."""

    scores: Mapping[str, Sequence[Scores]]
    test_ratio: float | None

    @property
    def own(self) -> str:
        return next(iter(self.scores))

    def values(self, model: str, metric: str) -> list[float | None]:
        return [scores[metric] for scores in self.scores[model]]

    def of(self, metric: str) -> list[Standing]:
        differences = {
            model: [
                None if ours is None or theirs is None else theirs - ours
                for ours, theirs in zip(
                    self.values(self.own, metric), self.values(model, metric), strict=True
                )
            ]
            if model != self.own
            else []
            for model in self.scores
        }
        p_values = uncertainty.holm(
            [
                uncertainty.paired_p_value(values, self.test_ratio) if self.test_ratio else None
                for values in differences.values()
            ]
        )
        rows = []
        for model, p in zip(self.scores, p_values, strict=True):
            difference = _moments(differences[model])[0]
            moments = _moments(self.values(model, metric))
            rows.append(
                Standing(model, metric, *moments, difference, p, _verdict(metric, difference, p))
            )
        return rows

    def by_model(self, metrics: Sequence[str]) -> dict[str, tuple[Standing, ...]]:
        return dict(zip(self.scores, zip(*map(self.of, metrics), strict=True), strict=True))

    def summary(self) -> pa.Table:
        rows = [row._asdict() for rows in self.by_model(METRICS).values() for row in rows]
        return pa.Table.from_pylist(rows)

    def table(self) -> pa.Table:
        """For scores.parquet."""
        columns = dict.fromkeys((*METRICS, "test_ratio"), pa.float64())
        rows = [
            {"model": model, "split": number, **scores, "test_ratio": self.test_ratio}
            for model, splits in self.scores.items()
            for number, scores in enumerate(splits, start=1)
        ]
        return pa.Table.from_pylist(rows, pa.schema({"model": "str", "split": "int64"} | columns))

    @classmethod
    def read(cls, file: Location) -> "Standings":
        scores: dict[str, list[Scores]] = {}
        try:
            rows = parquet_table(file).to_pylist()
            for row in rows:
                scores.setdefault(row["model"], []).append({name: row[name] for name in METRICS})
            return cls(scores, rows[0]["test_ratio"])
        except (LookupError, ValueError) as error:
            raise InputError(f"{file}: this file is damaged. Delete it to start over.") from error


def _moments(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = uncertainty.defined(values)
    return (
        float(known.mean()) if len(known) else None,
        float(known.std(ddof=1)) if len(known) > 1 else None,
    )


def _verdict(metric: str, difference: float | None, p: float | None) -> str | None:
    if difference is None or p is None:
        return None
    if p >= uncertainty.LEVEL:
        return "unclear"
    return "better" if (difference < 0) == (metric in LOWER_IS_BETTER) else "worse"
