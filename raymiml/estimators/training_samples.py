"""Keep a model's training samples apart from those that it is scored on."""

import numpy as np

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted
from raymiml.data.copies import content_keys, has_copy_among, hashed, with_copy_keys, with_ids
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.groups import PERSON, has_same
from raymiml.data.targets import is_checked
from raymiml.estimators.context import FitContext


def digest_samples(parts: list[LabeledData]) -> np.ndarray:
    """Digest the copy keys of the samples that a fit learns from. Sorting hides their order."""
    keys = np.concatenate([part.origin.copy_keys[is_checked(part)] for part in parts])
    return np.unique(_digests(keys[keys != 0]))


def _digests(keys: np.ndarray) -> np.ndarray:
    # A key is nearly linear in the features, and so could be solved for them.
    return hashed(key.to_bytes(8, "little") for key in keys.tolist())


def recognise(data: LabeledData, known: np.ndarray | None, context: FitContext) -> np.ndarray:
    """Mark the aligned samples that are among those of `digest_samples`, which old models lack."""
    if known is None:
        return np.zeros(len(data), bool)
    keys = content_keys(data, context.digests, context.executor)
    return np.isin(_digests(keys), known) | np.isin(_digests(with_ids(keys, data)), known)


def without_training(data: LabeledData, was_trained_on: np.ndarray, option: str) -> LabeledData:
    """Leave out the marked samples and the others of their people, and count them.

    option: how to ask for a score on all samples.
    """
    if not was_trained_on.any():
        return data
    noun = kind_of(data).noun
    is_related = was_trained_on | has_same(PERSON, data, data[was_trained_on])
    problem = f"{data.origin.source}: the model was trained on {was_trained_on.sum():,} of its "
    problem += counted(len(data), noun)
    if n_related := is_related.sum() - was_trained_on.sum():
        problem += f", and on the people of {n_related:,} more"
    if is_related.all():
        raise InputError(
            f"{problem}, so none is left to score. Give other data, or ask for the score on the "
            f"training data with {option}."
        )
    n_left = len(data) - is_related.sum()
    warn_of_data(f"{problem}. Those are left out, and the scores are for the other {n_left:,}.")
    return data[~is_related]


def without_shared(data: LabeledData, validation: LabeledData, context: FitContext) -> LabeledData:
    """Leave out the training samples whose content or person the validation data has too."""
    data, validation = with_copy_keys([data, validation], context.digests, context.executor)
    is_shared = has_copy_among(data, [validation]) | has_same(PERSON, data, validation)
    if not is_shared.any():
        return data
    problem = f"{is_shared.sum():,} of the {counted(len(data), 'sample')} of X are in validation "
    problem += "too, or their people are" if PERSON in data.origin.split_columns else "too"
    if is_shared.all():
        raise InputError(f"{problem}. Give other samples for validation, or none.")
    warn_of_data(f"{problem}, and are left out of training.")
    return data[~is_shared]
