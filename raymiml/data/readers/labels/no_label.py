"""Handle a word that stands for no label, such as "No Finding"."""

import re
from dataclasses import replace

import numpy as np

from raymiml.core.errors import warn_of_data
from raymiml.core.messages import did_you_mean, quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.options import ReadOptions

_NONE = re.compile(r"(?i)no[ _-]?(finding|call|label|tag)s?|none|nothing")
# Beside other labels, these say something of their own: "no helmet" does beside "rider".
_NONE_IF_ALONE = re.compile(r"(?i)no[ _-].+|normal|healthy|negative|background")


def without_no_label(data: LabeledData, options: ReadOptions) -> LabeledData:
    """Remove the labels that `no_label` names. If it names none, look for such a label."""
    # Such words were taken out of votes before they were counted.
    if data.Y is None or (data.origin.annotators and options.no_label):
        return data
    kept = true_labels(data.label_names, data.origin.source, options)
    if len(kept) == len(data.label_names):
        is_settled = options.schema or "" in (options.no_label or ())
        if data.origin.has_open_labels and not is_settled:
            _question_words(data, options)
        return data
    if not len(kept) and np.isnan(data.Y).any():
        return replace(data, Y=None, label_names=None)
    return replace(data, Y=data.Y[:, kept], label_names=[data.label_names[n] for n in kept])


def true_labels(names: list[str], source: str, options: ReadOptions) -> np.ndarray:
    """List the places of the names that are no word for no label. Warn of a word that is unused."""
    keys, words = list(map(spelling_key, names)), options.no_label or ()
    for word in filter(None, () if options.schema else words):
        if spelling_key(word) not in keys:
            hint = did_you_mean(word, names)
            warn_of_data(f'{source}: no sample says "{word}" for no label. {hint}')
    return np.flatnonzero(~np.isin(keys, list(map(spelling_key, words))))


def _question_words(data: LabeledData, options: ReadOptions) -> None:
    """Refuse names that may mean none. Where no sample has two labels, they are classes."""
    present = data.Y == 1
    if not (has_several := present.sum(axis=1) > 1).any():
        return
    words = [
        name
        for name, is_beside in zip(data.label_names, present[has_several].any(axis=0), strict=True)
        if _NONE.fullmatch(name) or (_NONE_IF_ALONE.fullmatch(name) and not is_beside)
    ]
    if words:
        readings = [Reading(f'"{word}" as no label', {"no_label": [word]}) for word in words]
        readings += [Reading("all these as no label", {"no_label": words})] * (len(words) > 1)
        readings.append(Reading(f"{quoted(words)} as a label", {"no_label": [""]}))
        problem = f"{data.origin.source}: {quoted(words)} could be a label, or may mean none."
        raise ambiguity(problem, readings, options)
