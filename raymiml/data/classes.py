"""Read a class per sample as a label matrix with one label present in each row."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import spelling_key

_NEGATIVE_WORDS = frozenset(
    {"absent", "background", "benign", "control", "false", "healthy", "negative", "neg"}
    | {"no", "non", "none", "normal", "not", "other"}
)


class ClassLabels(NamedTuple):
    """An (n_samples, n_classes) label matrix, and the values that its columns stand for."""

    Y: np.ndarray
    classes: list[Any]

    @property
    def names(self) -> list[str]:
        return [str(int(c)) if isinstance(c, float) else str(c) for c in self.classes]

    def names_from(self, name_of: Mapping[Any, str]) -> list[str]:
        """Give each class the label's name that training gave it, or else its own."""
        return [name_of.get(*pair) for pair in zip(self.classes, self.names, strict=True)]

    def in_order_of(self, label_names: Sequence[str] | None) -> "ClassLabels":
        """Give classes that are texts a column per name. Numbers take the names in their order."""
        if label_names is None or not isinstance(self.classes[0], str):
            return self
        names = [str(name) for name in label_names]
        if unknown := [value for value in self.classes if value not in names]:
            raise InputError(
                f"y has classes that label_names lacks: {quoted(unknown)}. Add them, or leave "
                "label_names out."
            )
        never = np.where(np.isnan(self.Y[:, 0]), self.Y[:, 0], 0)
        columns = dict(zip(self.classes, self.Y.T, strict=True))
        return ClassLabels(np.column_stack([columns.get(name, never) for name in names]), names)


def as_classes(y: Any, includes_marks: bool = False) -> ClassLabels | None:
    """Convert a flat `y` of texts or whole numbers, or give None for any other.

    None and NaN are not checked. 0 and 1, or -1 and 1, are one label's marks, unless
    `includes_marks`.
    """
    if isinstance(y, str) or not (isinstance(y, Sequence) or getattr(y, "ndim", 0) == 1):
        return None
    if hasattr(y, "isna"):
        y = [None if is_gap else value for value, is_gap in zip(y, y.isna(), strict=True)]
    values = y.tolist() if hasattr(y, "tolist") else y
    if not all(v is None or isinstance(v, str | Real | np.bool_) for v in values):
        return None
    values = [v.item() if isinstance(v, np.generic) else v for v in values]
    found = {value for value in values if value is not None and value == value}
    texts = {value for value in found if isinstance(value, str)}
    if not found or any(value % 1 for value in found - texts):
        return None
    if not includes_marks and _are_marks(found):
        return None
    if texts and texts != found:
        raise InputError(
            f'y has both texts and numbers, such as "{min(texts)}" and {min(found - texts)}. '
            "Give all classes in one form, and None for a sample that was not checked."
        )
    column = {value: number for number, value in enumerate(sorted(found))}
    numbers = np.array([column.get(value, -1) for value in values])[:, None]
    Y = np.where(numbers < 0, np.nan, numbers == np.arange(len(column)))
    return ClassLabels(Y.astype(np.float32), list(column))


def _are_marks(values: set[Any]) -> bool:
    try:
        numbers = {number for number in map(float, values) if number == number}
    except ValueError:
        return False
    return numbers <= {0, 1} or numbers <= {-1, 1}


def positive_class(names: Sequence[str]) -> int:
    """Pick the class that sensitivity is about: the last, unless only it has a negative's name."""
    keys = [spelling_key(name).replace("-", " ").replace("_", " ").split() for name in names]
    is_negative = [bool(words) and words[0] in _NEGATIVE_WORDS for words in keys]
    return 0 if is_negative == [False, True] else len(names) - 1


def not_one_class(Y: np.ndarray) -> np.ndarray:
    """List the samples that have several labels, or for which every label is absent."""
    return np.flatnonzero(((Y == 1).sum(axis=1) > 1) | (Y == 0).all(axis=1))


def with_others_absent(marks: np.ndarray) -> np.ndarray:
    """Mark a sample's unchecked classes as absent, if one class is present."""
    return np.where(np.isnan(marks) & (marks == 1).any(axis=1, keepdims=True), 0, marks)
