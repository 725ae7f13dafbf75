"""The readers' keywords, and the refusal of an ambiguous file with the keywords that settle it."""

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from raymiml.core import process
from raymiml.core.errors import InputError, did_you_mean
from raymiml.core.process import set_within
from raymiml.data.align import Schema
from raymiml.data.groups import NO_GROUP
from raymiml.data.label_lists import spelling_key
from raymiml.storage.documents import uncompressed_name
from raymiml.storage.location import Location

MinusOne = Literal["absent", "unchecked", "present"]
Blank = Literal["absent", "unchecked"]
Gaps = Literal["refuse", "median", "drop"]

NO_ANNOTATOR = "none"
MARK_OF = {"present": 1.0, "absent": 0.0, "unchecked": np.nan}
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")
OTHER_SUFFIXES = (".xml", ".arff", ".mat", ".yaml", ".yml")
_CHOICES = {"minus_one": MinusOne, "blank": Blank, "gaps": Gaps}

_MAX_READINGS = 8
# How many further ambiguities a printed command settles along with the first.
_MAX_DEPTH = 2

_command: ContextVar[tuple[Sequence[str], Mapping[str, Any]]] = ContextVar("command")


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_dataset`, and what a fitted model expects of a file.

    label_file, labels: the `labels` keyword, which is either a file or folder, or names.
    has_groups: false if the `group` keyword says that there are none.
    infers_group: false if that keyword says anything.
    may_hold_votes: false if the `annotator` keyword says that there is none.
    is_trusted: the file's labels override the data's, so no empty cell is taken for absent unasked.
    path: the data's, for the commands that a message prints. A table in memory has none.
    table_name: what messages call a table in memory.
    schema: what training read, whose names settle what would be ambiguous.
    training_medians: gives the median of each of the schema's features, which then fills gaps.
    inferred: receives the keywords that the file's content has settled, for later files.
    samples_only: skip the labels and groups, so that they cannot stop a prediction. Nor does a
        file of one sample that cannot be read: `origin.problems` names it.
    """

    label_file: Location | None = None
    labels: Sequence[str] | None = None
    features: Sequence[str] | None = None
    id: str | None = None
    group: str | None = None
    root: Location | None = None
    label_columns: Sequence[str] | None = None
    header: bool | None = None
    sheet: str | None = None
    separator: str | None = None
    no_label: Sequence[str] | None = None
    minus_one: MinusOne | None = None
    blank: Blank | None = None
    gaps: Gaps | None = None
    annotator: str | None = None
    text: str | None = None
    has_groups: bool = field(default=True, compare=False)
    infers_group: bool = field(default=True, compare=False)
    may_hold_votes: bool = field(default=True, compare=False)
    is_trusted: bool = field(default=False, compare=False)
    path: str | None = field(default=None, compare=False)
    table_name: str = field(default="the table", compare=False)
    schema: Schema | None = field(default=None, compare=False)
    training_medians: Callable[[], np.ndarray] | None = field(default=None, compare=False)
    inferred: dict[str, Any] = field(default_factory=dict, compare=False)
    samples_only: bool = field(default=False, compare=False)

    @property
    def expected_features(self) -> Sequence[str]:
        return (self.schema and self.schema.feature_names) or ()

    @property
    def expected_labels(self) -> Sequence[str]:
        return self.schema.label_names if self.schema else ()

    @property
    def accepts_gaps(self) -> bool:
        return self.gaps in ("median", "drop")

    @property
    def labels_keyword(self) -> str:
        """The keyword that names the label columns of the table that has the labels."""
        return "label_columns" if self.label_file else "labels"

    def means_none(self, name: str) -> bool:
        """Tell whether `no_label` has this word, in any spelling."""
        return any(spelling_key(word) == spelling_key(name) for word in self.no_label or ())

    def keywords(self) -> dict[str, Any]:
        """Give the keywords that are set, as `read_dataset` takes them."""
        values = {name: getattr(self, name) for name in KEYWORDS}
        values["labels"] = self.label_file or self.labels
        values["group"] = self.group if self.has_groups else NO_GROUP
        values["annotator"] = self.annotator if self.may_hold_votes else NO_ANNOTATOR
        return {
            name: str(value) if isinstance(value, Location) else value
            for name, value in values.items()
            if value is not None
        }

    def with_keywords(self, **keywords: Any) -> "ReadOptions":
        """Check keywords of `read_dataset`, and set those that are not None."""
        values = {name: value for name, value in keywords.items() if value is not None}
        if "labels" in values:
            is_file = is_label_file(values["labels"])
            values["label_file"] = Location.of(values["labels"]) if is_file else None
            values["labels"] = None if is_file else values["labels"]
        if "group" in values:
            values["has_groups"] = str(values["group"]).lower() != NO_GROUP
            values["group"] = values["group"] if values["has_groups"] else None
            values["infers_group"] = False
        if "annotator" in values:
            values["may_hold_votes"] = values["annotator"] != NO_ANNOTATOR
            values["annotator"] = values["annotator"] if values["may_hold_votes"] else None
        if "root" in values:
            values["root"] = Location.of(values["root"])
        for name in ("labels", "features", "label_columns", "no_label"):
            if (given := values.get(name)) is not None:
                values[name] = [given] if isinstance(given, str) else [str(item) for item in given]
        for name in values.keys() & _CHOICES:
            if (value := values[name]) not in (choices := get_args(_CHOICES[name])):
                raise InputError(f"{name} is {value!r}. {did_you_mean(str(value), choices)}")
        if values.get("separator") == "":
            raise InputError('separator is empty. To split at no comma or space, give ";".')
        return replace(self, **values)

    def refuse_label_file(self, source: object, form: str) -> None:
        """Raise if a label file was given for `form`, a format that holds its own labels."""
        if self.label_file:
            raise InputError(
                f"{source}: {form} holds its own labels, so {self.label_file} cannot be used. "
                "Leave out --labels, or give it names from the file."
            )


KEYWORDS = tuple(item.name for item in fields(ReadOptions)[1:] if item.compare)


def is_label_file(labels: object) -> bool:
    """Tell whether a value of `labels` names a file or folder, and not a column or variable."""
    if not isinstance(labels, str):
        return isinstance(labels, os.PathLike)
    is_file = has_suffix(labels.partition("?")[0], TABLE_SUFFIXES + OTHER_SUFFIXES)
    return is_file or labels.endswith("/") or ("/" in labels and Location.of(labels).is_dir())


def has_suffix(name: str, suffixes: str | tuple[str, ...]) -> bool:
    """Tell whether a file's name ends so, in any case, and before any .gz or .bz2."""
    return uncompressed_name(name).lower().endswith(suffixes)


class UnknownNameError(InputError):
    """A keyword names a column or variable that the file does not have."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def require_names(wanted: Iterable[Any], known: Collection[str], source: object, noun: str) -> None:
    """Raise `UnknownNameError` for the first of `wanted` that is neither None nor `known`."""
    for name in wanted:
        if name is not None and name not in known:
            hint = did_you_mean(name, known) if known else f"It has no {noun}s to choose from."
            raise UnknownNameError(f'{source}: there is no {noun} "{name}". {hint}', name)


class Reading(NamedTuple):
    """One way to read a file, and the keywords of `read_dataset` that pick it."""

    description: str
    keywords: dict[str, Any]


BLANK_READINGS = (
    Reading("such samples without labels", {"blank": "absent"}),
    Reading("such samples as not checked", {"blank": "unchecked"}),
)


class AmbiguityError(InputError):
    """A file can be read in several ways, or in one that the user has to ask for."""

    problem = ""
    readings: Sequence[Reading] = ()


def ambiguity(problem: str, readings: Sequence[Reading], options: ReadOptions) -> AmbiguityError:
    """Build the error that states a problem, and lists a command for each reading."""
    error = AmbiguityError(with_commands(problem, readings, options))
    error.problem, error.readings = problem, readings
    return error


def which_samples(source: str, readings: list[Reading], options: ReadOptions) -> AmbiguityError:
    choices = ", or ".join(reading.description for reading in readings)
    return ambiguity(f"{source}: the samples could be {choices}.", readings, options)


def with_commands(problem: str, readings: Sequence[Reading], options: ReadOptions) -> str:
    """Follow a problem with each reading and its command, which stands on a line of its own."""
    lines = [problem]
    for description, keywords in readings[:_MAX_READINGS]:
        lines += [f"  For {description}:", f"    {_command_for(keywords, options)}"]
    return "\n".join(lines)


def called_as(arguments: Sequence[str], keywords: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Have messages print the user's own command: its other arguments, and its reader's flags."""
    return set_within(_command, (arguments, keywords))


def running_command(keywords: Mapping[str, Any]) -> str | None:
    """Give the user's own command with these reader's keywords, or None in a Python program."""
    return _command_for(keywords, ReadOptions(path="")) if _command.get(None) else None


def _command_for(keywords: Mapping[str, Any], options: ReadOptions) -> str:
    if options.path is None:
        return ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    arguments, given = _command.get((["raymiml", "inspect", options.path], options.keywords()))
    flags = (_as_flags(name, value) for name, value in {**given, **keywords}.items())
    return shlex.join([*arguments, *(word for words in flags for word in words)])


def _as_flags(name: str, value: Any) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag if value else f"--no-{name}"]
    values = [value] if isinstance(value, str) else list(value)
    if name != "no_label" and not isinstance(value, str):
        # Commas separate names, unless the flag is repeated.
        has_commas = any("," in item for item in values)
        values = values * (1 + (len(values) == 1)) if has_commas else [",".join(values)]
    return [word for item in values for word in (flag, item)]


def with_tried_readings(
    error: AmbiguityError, read: Callable[[ReadOptions], object], options: ReadOptions
) -> AmbiguityError:
    """Try an error's readings, and keep those that work.

    One that leads to another ambiguity is replaced by that one's readings. If none works, all stay,
    and the command then names the file's next fault.
    """

    def working(readings: Sequence[Reading], depth: int) -> Iterator[Reading]:
        for reading in readings[:_MAX_READINGS]:
            try:
                read(options.with_keywords(**reading.keywords))
            except AmbiguityError as further:
                joined = [_join(reading, more) for more in further.readings]
                yield from working(joined, depth + 1) if depth < _MAX_DEPTH else ()
            except (InputError, OSError):
                continue
            else:
                yield reading

    with silenced():
        found = list(working(error.readings, 0))
    keywords = [reading.keywords for reading in found]
    readings = [r for number, r in enumerate(found) if r.keywords not in keywords[:number]]
    return ambiguity(error.problem, readings or error.readings, options)


def _join(first: Reading, second: Reading) -> Reading:
    """Combine two readings. If the second undoes the first, only it describes the result."""
    keywords = first.keywords | second.keywords
    is_kept = all(keywords[name] == value for name, value in first.keywords.items())
    description = f"{first.description}, and {second.description}"
    return Reading(description if is_kept else second.description, keywords)


def silenced() -> AbstractContextManager[None]:
    """Keep back the notes and warnings of a reading that is only tried."""
    return process.silenced("raymiml.data")
