"""Bring the content of a model file of format 1 or 2 to today's format.

Nothing else knows what those formats lacked, or what they called their arrays.
"""

import re
from typing import Any

import numpy as np
from scipy.special import log_expit, logit, softmax

Arrays = dict[str, np.ndarray]

_LATER_KEYS = {"bag_sizes": None, "classes": None, "encoder": None, "encoding": None}
# Format 1 compressed no outliers, as if every radius were infinite.
_NO_OUTLIERS = {"median": 0, "radius": np.inf, "nearest": np.inf, "farthest": np.inf, "offset": 0}
_LATER_ARRAYS = {f"outliers.{key}": np.full(1, own, float) for key, own in _NO_OUTLIERS.items()}

# Each pattern replaces the start of a name. All are applied, from top to bottom.
_COMMON_NAMES = {
    r"frozen\.": "encoder.",
    r"verdict\.cuts": "rule.thresholds",
    r"verdict\.": "rule.",
}
_SVM_NAMES = {
    r"(.*)\.coefficients$": r"\1.coefficients.data",
    r"(.*)\.indices$": r"\1.coefficients.indices",
    r"(.*)\.offsets$": r"\1.coefficients.indptr",
    r"(.*)\.machine_of$": r"\1.svm_index",
    r"(base|threshold)\.(coefficients|intercepts|svm_index)": r"\1.duals.\2",
    r"(base|threshold)\.support": r"\1.support_vectors",
}
_RECIPE_NAMES = {
    "paper": {
        r"mixture\.": "stages.mixture.",
        r"subtasks": "stages.ensemble.subtasks",
        r"base\.": "stages.ensemble.svms.",
        r"threshold\.": "stages.threshold_svms.",
    },
    "auto": {
        r"lens\.(\d)\.head": r"instance_models.\1.weights",
        r"lens\.(\d)\.view\.": r"instance_models.\1.nystroem.scaler.",
        r"lens\.(\d)\.": r"instance_models.\1.nystroem.",
        r"modelled": "is_modelled",
        r"(instance_models|is_modelled|mixture|selector)": r"featurizer.\1",
        r"support\.(\d)\.vectors": r"support.\1",
        r"blend\.": "combination.",
        r"coded\.": "mean_svms.",
        r"matched\.": "match_svms.",
        r"(featurizer|support|combination|subtasks|\w+_svms)": r"stages.base_learners.\1",
        r"pooled\.(first|second)": r"pooled.\1_pass",
        r"pooled\.": "stages.meta_classifier.",
        r"threshold\.own_weights": "stages.threshold_svms.linear_weights",
        r"threshold\.say": "stages.threshold_svms.shrinkage",
        r"threshold\.line": "stages.threshold_svms.platt",
        r"threshold\.mix": "stages.threshold_svms.output_weights",
        r"threshold\.": "stages.threshold_svms.svms.",
    },
}
# For each set of SVMs, the array that has a row for each of its support vectors.
_SUPPORT_OF = {
    "base": "base.support",
    "threshold": "threshold.support",
    "coded": "support.0.vectors",
    "matched": "support.0.vectors",
}


def upgrade(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Give the header and the arrays as this version would have written that model."""
    arrays = _with_rule_in_parts(_renamed(_LATER_ARRAYS | arrays, _COMMON_NAMES))
    if header["method"] == "imimlc":
        for svms, support in _SUPPORT_OF.items():
            if (intercepts := arrays.get(f"{svms}.intercepts")) is not None:
                shape = len(intercepts), len(arrays[support])
                arrays[f"{svms}.coefficients.shape"] = np.array(shape)
        arrays = _renamed(arrays, _SVM_NAMES | _RECIPE_NAMES[header["parameters"]["recipe"]])
    header = _LATER_KEYS | header
    header["encoder"] = header.pop("frozen_backbone", None) or header["encoder"]
    return header, arrays


def _renamed(arrays: Arrays, names: dict[str, str]) -> Arrays:
    for old, new in names.items():
        arrays = {re.sub(f"^{old}", new, name): array for name, array in arrays.items()}
    return arrays


def _with_rule_in_parts(arrays: Arrays) -> Arrays:
    """Take apart the decision rule's packed arrays.

    Format 2 kept a row of raw scores for each held-out sample. Each of those entries becomes a bin
    of its own, so that other thresholds come out as they did.
    """
    line = arrays.pop("rule.line")
    arrays |= {"rule.calibration.0": np.array(line[0]), "rule.calibration.1": line[1:]}
    arrays.setdefault("rule.exclusive", np.array(False))
    if "rule.held_out.flags" not in arrays:
        return arrays
    scores, truth, flags = (arrays.pop(f"rule.held_out.{n}") for n in ("scores", "truth", "flags"))
    logits = float(line[0]) * scores + line[1:]
    if arrays["rule.exclusive"]:
        logits = logit(softmax(log_expit(logits), axis=1).clip(1e-12, 1 - 1e-12))
    held_out = {
        "entries.logits": logits,
        "entries.n_entries": ~np.isnan(truth),
        "entries.n_present": np.nan_to_num(truth),
        **dict(zip(("all_have_labels", "is_calibrated", "keeps_zero"), flags, strict=True)),
    }
    return arrays | {f"rule.held_out.{name}": np.asarray(own) for name, own in held_out.items()}
