"""Handle a word that stands for no label, such as "No Finding"."""

import re
from dataclasses import replace

import numpy as np

from raymiml.core.errors import warn_of_data
from raymiml.core.messages import did_you_mean
from raymiml.data.dataset import LabeledData
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity, warn_of_reading
from raymiml.data.readers.options import ReadOptions

_NEGATION = re.compile(r"(?i)no[ _-].+|nocall|none|nothing")
_MAX_CHANCE = 1e-3


def without_no_label(data: LabeledData, options: ReadOptions) -> LabeledData:
    """Remove the labels that `no_label` names. Without that keyword, look for such a label."""
    if data.Y is None:
        return data
    if options.no_label is None:
        if data.origin.has_open_labels and not options.schema:
            _question_lone_label(data, options)
        return data
    if data.origin.annotators:
        # Such words were taken out before the votes were counted.
        return data
    kept = true_labels(data.label_names, data.origin.source, options)
    return replace(data, Y=data.Y[:, kept], label_names=[data.label_names[n] for n in kept])


def true_labels(names: list[str], source: str, options: ReadOptions) -> np.ndarray:
    """List the places of the names that are no word for no label. Warn of a word that is unused."""
    keys, words = list(map(spelling_key, names)), options.no_label or ()
    for word in filter(None, () if options.schema else words):
        if spelling_key(word) not in keys:
            hint = did_you_mean(word, names)
            warn_of_data(f'{source}: no sample says "{word}" for no label. {hint}')
    return np.flatnonzero(~np.isin(keys, list(map(spelling_key, words))))


def _question_lone_label(data: LabeledData, options: ReadOptions) -> None:
    """Warn of a label that always stands alone, in a file where every sample has some label.

    Its wording has to be a denial, or its standing alone too regular for chance. If the pictures
    had to be searched for, no release has read the file, and a denial is refused instead.
    """
    present = data.Y == 1
    n_labels = present.sum(axis=1)
    if ((n_labels == 0) & ~np.isnan(data.Y).all(axis=1)).any():
        return
    for column in np.flatnonzero(present.any(axis=0) & ~present[n_labels > 1].any(axis=0)):
        name, is_own = data.label_names[column], present[:, column]
        others = n_labels[~is_own & (n_labels > 0)]
        chance = (((others == 1).sum() + 1) / (others.sum() + 1)) ** is_own.sum()
        is_denial = _NEGATION.fullmatch(name) is not None and len(others) > 0
        if not is_denial and (chance > _MAX_CHANCE or is_own.mean() < 0.05):
            continue
        problem = f'{data.origin.source}: "{name}" never stands beside another label'
        as_none = Reading(f'"{name}" as a word for no label', {"no_label": [name]})
        if is_denial and data.origin.were_files_searched:
            as_label = Reading(f'"{name}" as a label', {"no_label": [""]})
            raise ambiguity(f"{problem}, and may mean none.", [as_none, as_label], options)
        warn_of_reading(f"{problem}. It is read as a label, but may mean none.", as_none, options)
