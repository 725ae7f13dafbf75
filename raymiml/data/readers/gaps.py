"""Fill or drop the gaps in a file's features, as the `gaps` keyword says."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core.errors import warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data.dataset import Checked, LabeledData, bag_sizes, is_on_storage, kind_of
from raymiml.data.gaps import filled, medians_of
from raymiml.data.numbered_columns import numbered_places
from raymiml.data.readers.options import ReadOptions

log = logging.getLogger(__name__)


def with_gaps_mended(data: LabeledData, medians: Any, options: ReadOptions) -> LabeledData:
    """Mend bags or vectors that hold NaN. Those on storage come with their features' `medians`."""
    if is_on_storage(data) and options.gaps == "drop":
        # A shard drops such rows as it is loaded, which leaves a vector without any.
        return data if kind_of(data).has_instances else data[bag_sizes(data) > 0]
    if not is_on_storage(data):
        values = np.concatenate(kind_of(data).matrices(data.X))
        is_gap, source = np.isnan(values), data.origin.source
        names = np.array(data.feature_names or range(1, data.n_features + 1), dtype=str)
        found = f"{counted(is_gap.sum(), 'gap')} in {quoted(names[is_gap.any(axis=0)])}"
        if options.gaps == "drop":
            n_rows = counted(is_gap.any(axis=1).sum(), "row")
            warn_of_data(f"{source}: {n_rows} left out, for {found}.")
            return without_gap_rows(data)
        log.info("%s: %s filled with the feature's median.", source, found)
        medians = medians_of(values)
    origin = replace(data.origin, with_gaps=None if options.samples_only else data.X)
    X = filled(_fill_values(medians, data.feature_names, options), data.X)
    return replace(data, X=Checked(X), origin=origin)


def without_gap_rows(data: LabeledData) -> LabeledData:
    """Keep the vectors that have no gap, or such instances of each bag."""
    masks = [~np.isnan(matrix).any(axis=1) for matrix in kind_of(data).matrices(data.X)]
    if not kind_of(data).has_instances:
        return data[masks[0]]

    def kept(per_bag: Any) -> Any:
        return per_bag and [np.asarray(a)[mask] for a, mask in zip(per_bag, masks, strict=True)]

    fields = {name: kept(getattr(data, name)) for name in ("instance_ids", "instance_labels")}
    origin = replace(data.origin, rows=kept(data.origin.rows))
    return replace(data, X=Checked(kept(data.X)), **fields, origin=origin)


def _fill_values(medians: np.ndarray, names: list[str] | None, options: ReadOptions) -> np.ndarray:
    """Give each feature's median in training, or else the one that it has in this file."""
    if not options.training_medians:
        return medians
    trained = options.training_medians()
    if not (names and options.expected_features):
        places = numbered_places(names or ()) or slice(None)
        return trained[places] if len(trained) == len(medians) else medians
    by_name = dict(zip(map(str.lower, options.expected_features), trained, strict=True))
    pairs = zip(names, medians, strict=True)
    return np.array([by_name.get(name.lower(), own) for name, own in pairs])
