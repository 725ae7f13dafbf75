"""Match a data set's features and labels to those of a model, or of the training data."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raymiml.core.errors import InputError, counted, quoted, warn_of_data
from raymiml.data import dataset
from raymiml.data.dataset import IN_MEMORY, LabeledData, bag_sizes, kind_of, with_samples
from raymiml.data.encoding import Encoding, embedding_hint, n_cells, require_same_encoding
from raymiml.data.kinds import KINDS
from raymiml.data.kinds.base import SampleKind
from raymiml.data.label_lists import numbered_labels, spelling_key
from raymiml.data.passes import map_instances

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(\.0|\D*)", re.DOTALL)


@dataclass(frozen=True)
class Schema:
    """The kind of sample, the features and the labels that a model was trained on."""

    kind: str
    n_features: int
    feature_names: list[str] | None
    label_names: list[str]
    encoding: Encoding | None = None

    @property
    def sample_kind(self) -> SampleKind:
        return KINDS[self.kind]

    @classmethod
    def of(cls, data: LabeledData) -> "Schema":
        names = data.feature_names, data.label_names
        return cls(data.kind, data.n_features, *names, data.origin.encoding)


def align(data: LabeledData, schema: Schema) -> LabeledData:
    return align_labels(align_features(data, schema), schema)


def align_features(data: LabeledData, schema: Schema) -> LabeledData:
    """Put the features in the schema's order: by name if both sides have names, else by number."""
    source, wanted = data.origin.source, schema.sample_kind
    are_arrays = not (wanted.encoder or kind_of(data).encoder)
    if are_arrays and data.kind != wanted.name and source != IN_MEMORY:
        data = _as_other_arrays(data)
    if data.kind != wanted.name:
        hint = wanted.hints.get(data.kind, "") if source == IN_MEMORY else ""
        problem = f"{source} holds {data.kind}, but training used {wanted.name}. {hint}"
        raise InputError(problem.rstrip() + embedding_hint(schema.encoding, data.kind))
    if wanted.encoder:
        return data
    if data.origin.encoding or source != IN_MEMORY:
        require_same_encoding(data.origin.encoding, schema.encoding, source)
    require_whole_grids(data, schema.encoding)
    if not bag_sizes(data).any():
        empty = [np.empty((0, schema.n_features))] * len(data)
        return with_samples(data, lambda _: empty, feature_names=schema.feature_names)
    numbers = [str(number) for number in range(data.n_features)]
    if data.origin.has_numbered_features and set(schema.feature_names or ()) == set(numbers):
        data = replace(data, feature_names=data.feature_names or numbers)
    if data.feature_names is None or schema.feature_names is None:
        if data.n_features != schema.n_features:
            raise InputError(
                f"{source} has {counted(data.n_features, 'feature')}, but training used "
                f"{schema.n_features:,}. Give the same features in the same order."
            )
        if data.feature_names is None:
            return data
        order = np.argsort(places_among_unnamed(data.feature_names, source))
        return _with_features(data, order, [data.feature_names[column] for column in order])
    if data.feature_names == schema.feature_names:
        return data
    position = _positions(data.feature_names, schema.feature_names)
    stems = tuple(spelling_key(f"{name}=") for name in data.origin.nominal)
    # A nominal feature has a column per value, and a file need not hold every value.
    missing = [n for n in schema.feature_names if n not in position]
    missing = [name for name in missing if not spelling_key(name).startswith(stems)]
    if missing and not (data.origin.has_sparse_features and len(missing) < schema.n_features):
        raise InputError(
            f"{source} lacks features that training used: {quoted(missing)}. "
            f"It has {quoted(data.feature_names)}."
        )
    known = set(schema.feature_names)
    if surplus := [n for n in position if n not in known and spelling_key(n).startswith(stems)]:
        message = f"{source} has values that training did not, so they count as none: "
        warn_of_data(f"{message}{quoted(surplus)}.")
    order = np.array([position.get(name, -1) for name in schema.feature_names])
    return _with_features(data, order, schema.feature_names)


def require_whole_grids(data: LabeledData, encoding: Encoding | None) -> None:
    """Refuse bags that stand for pictures' cells, if one has more or fewer than `embed` wrote."""
    if size := n_cells(encoding):
        for row in np.flatnonzero(bag_sizes(data) != size + 1)[:1]:
            raise InputError(
                f'{data.origin.source}: bag "{data.ids[row]}" has '
                f"{counted(bag_sizes(data)[row], 'instance')}. A picture's has its {size} cells, "
                "and then the whole picture. Embed the pictures again."
            )


def _as_other_arrays(data: LabeledData) -> LabeledData:
    """Turn vectors into bags of one, or the reverse. A file's rows do not say which they are."""
    is_stored = dataset.is_on_storage(data)
    if kind_of(data).has_instances:
        if (bag_sizes(data) != 1).any():
            return data
        if is_stored:
            return with_samples(data, lambda X: replace(X, has_instances=False))
        return with_samples(data, np.concatenate)
    roles = data.origin.columns
    is_table = data.origin.rows or (is_stored and len(roles.get("features", ())) > 1)
    if is_table and "id" not in roles:
        raise InputError(
            f"{data.origin.source}: the model takes bags, and no column is known to say which bag "
            "a row belongs to. Name it with --id."
        )
    return with_samples(data, lambda X: dataset.as_bags(replace(data, X=dataset.Checked(X))))


def _with_features(data: LabeledData, order: np.ndarray, names: list[str]) -> LabeledData:
    if names == data.feature_names:
        return data
    convert = partial(map_instances, function=partial(take_columns, order), n_features=len(order))
    return with_samples(data, convert, feature_names=names)


def take_columns(order: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Put a matrix's columns in this order, with zeros where it says -1."""
    if not matrix.size:
        return np.zeros((len(matrix), len(order)), matrix.dtype)
    return np.where(order < 0, 0, matrix[:, order])


def _positions(names: list[str], wanted: list[str]) -> dict[str, int]:
    """Map each name to its column. A wanted name that is missing may differ in case or spacing."""
    lacking = set(wanted).difference(names)
    by_key = {spelling_key(name): name for name in sorted(lacking)}
    known = set(wanted)
    return {n if n in known else by_key.get(spelling_key(n), n): i for i, n in enumerate(names)}


def align_labels(data: LabeledData, schema: Schema) -> LabeledData:
    """Put the labels in the schema's order: by name if both sides have names, else by number."""
    wanted, source = schema.label_names, data.origin.source
    if data.Y is None:
        raise InputError(f"{source} has no labels, so there is nothing to score against.")
    if data.label_names == wanted:
        return data
    Y, names = _with_spellings_apart(data, wanted)
    position = _positions(names, wanted)
    origin = replace(data.origin, has_open_labels=False, spellings={})
    has = f"{source} has {counted(len(position), 'label')}"
    unrelated = bool(position) and position.keys().isdisjoint(wanted)
    trained_nameless = unrelated and wanted == numbered_labels(len(wanted))
    if data.origin.has_unnamed_labels or (trained_nameless and not data.origin.has_open_labels):
        if len(position) != len(wanted):
            raise InputError(
                f"{has}, but training had {len(wanted):,}. Give the same labels in the same order."
            )
        renamed = [wanted[place] for place in places_among_unnamed(names, source)]
        # Renamed labels find their votes by position, which does not hold once they have moved.
        votes = origin.votes if renamed == wanted else None
        origin = replace(origin, has_unnamed_labels=False, votes=votes)
        return align_labels(replace(data, label_names=renamed, origin=origin), schema)
    if unrelated:
        raise InputError(
            f"{has} ({quoted(position)}), and none is among those of training ({quoted(wanted)})."
        )
    missing = [name for name in wanted if name not in position]
    if missing and not data.origin.has_open_labels:
        raise InputError(
            f"{has} and training had {len(wanted):,}: it lacks {quoted(missing)}. Add them, as "
            "absent or as not checked."
        )
    if surplus := sorted(position.keys() - set(wanted)):
        message = f"{source} has labels that training did not, and they are left out: "
        warn_of_data(f"{message}{quoted(surplus)}.")
    unchecked = np.isnan(data.Y).all(axis=1) & bool(position)
    padded = np.column_stack([Y, np.where(unchecked, np.nan, data.origin.unlisted)])
    Y = padded[:, [position.get(name, -1) for name in wanted]]
    return replace(data, Y=Y, label_names=wanted, origin=origin, **_align_entries(data, wanted))


def _align_entries(data: LabeledData, wanted: list[str]) -> dict[str, np.ndarray]:
    """Put the trusted marks and the weights, if there are any, in the order of `wanted`."""
    position = _positions(data.label_names, wanted)
    order = [position.get(name, -1) for name in wanted]
    return {
        name: np.pad(array, [(0, 0), (0, 1)], constant_values=default)[:, order]
        for name, default in (("trusted", np.nan), ("weights", 1.0))
        if (array := getattr(data, name)) is not None
    }


def _with_spellings_apart(data: LabeledData, wanted: list[str]) -> tuple[np.ndarray, list[str]]:
    """Give Y and its names, with a label's spellings apart again if training had several."""
    n_spellings = Counter(map(spelling_key, wanted))
    apart = {n: y for n, y in data.origin.spellings.items() if n_spellings[spelling_key(n)] > 1}
    if not apart:
        return data.Y, data.label_names
    columns = dict(zip(data.label_names, data.Y.T, strict=True)) | apart
    return np.column_stack(list(columns.values())), list(columns)


def _numbers(names: Sequence[str]) -> list[int]:
    """Give the names' numbers, or none if the names differ in anything else."""
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(found) < len(names) or len({(match[1], match[3]) for match in found}) != 1:
        return []
    return [int(match[2]) for match in found]


def numbered_places(names: Sequence[str]) -> list[int] | None:
    """Give each column's place by its number, if the names only count the columns from 0 or 1.

    The numbers may stand beside one word, as in x0 and x1.
    """
    if not (numbers := _numbers(names)):
        return None
    first = min(1, *numbers)
    places = [number - first for number in numbers]
    return places if sorted(places) == list(range(len(names))) else None


def places_among_unnamed(names: Sequence[str], source: object) -> list[int]:
    """Give each column's place among columns without names: by its number, or else its position.

    A word with a number may be a real name, as those of an alphabetical table are, so neither is
    safe if the two differ.
    """
    if (places := numbered_places(names)) and names[0].removesuffix(".0").isdecimal():
        return places
    if (numbers := _numbers(names)) == sorted(numbers):
        return list(range(len(names)))
    moved = [n for n, own, due in zip(names, numbers, sorted(numbers), strict=True) if own != due]
    raise InputError(
        f"{source} has the numbered columns {quoted(moved, 5)} out of order, and training's had no "
        "names to match them by. Sort them by their numbers or, if this is the order of training, "
        "give them without names."
    )
