"""The readers' keywords, which settle what a file does not make evident."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from raymiml.core.errors import InputError
from raymiml.core.messages import did_you_mean
from raymiml.storage.location import Location


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_dataset`, and what a fitted model expects of a file.

    label_file, labels: the `labels` keyword, which is either a file or names.
    expected_features, expected_labels: a model's names, which settle what would be ambiguous.
    samples_only: skip a table's labels and groups, so that they cannot stop a prediction.
    """

    label_file: Location | None = None
    labels: Sequence[str] | None = None
    features: Sequence[str] | None = None
    id: str | None = None
    group: str | None = None
    expected_features: Sequence[str] = field(default=(), compare=False)
    expected_labels: Sequence[str] = field(default=(), compare=False)
    samples_only: bool = field(default=False, compare=False)

    def refuse_label_file(self, source: object, form: str) -> None:
        """Raise if a label file was given for `form`, a format that holds its own labels."""
        if self.label_file:
            raise InputError(
                f"{source}: {form} holds its own labels, so {self.label_file} cannot be used. "
                "Leave out --labels, or give it names from the file."
            )

    def refuse_all(self, source: object, form: str) -> None:
        """Raise if any keyword was given for `form`, a format that takes none."""
        if self != ReadOptions():
            raise InputError(f"{source}: {form} takes no --labels, --features, --id or --group.")


class UnknownNameError(InputError):
    """A keyword names a column or variable that the file does not have."""

    name = ""


def require_names(wanted: Iterable[str], known: Collection[str], source: object, noun: str) -> None:
    """Raise `UnknownNameError` for the first of `wanted` that is not among `known`."""
    for name in wanted:
        if name not in known:
            error = UnknownNameError(
                f'{source}: there is no {noun} "{name}". {did_you_mean(name, known)}'
            )
            error.name = name
            raise error
