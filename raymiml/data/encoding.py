"""How `embed` made a data set's features. Shards record it, and so do models trained on them.

An encoding is a dict with the `kind` of the samples, the `network`'s name, a digest of its
`weights`, and the settings that the features depend on, such as `band`.
"""

import json
from typing import Any

import pyarrow as pa

from raymiml.core.errors import InputError, warn_of_data
from raymiml.data.kinds import KINDS
from raymiml.storage.documents import parse_json

Encoding = dict[str, Any]

_METADATA_KEY = b"raymiml.encoding"


def read_encoding(schema: pa.Schema, source: object) -> Encoding | None:
    """Read the encoding in a table's metadata, if `embed` has put one there."""
    text = (schema.metadata or {}).get(_METADATA_KEY)
    if text is None:
        return None
    encoding = parse_json(text, source)
    is_whole = isinstance(encoding, dict) and {"kind", "network", "weights"} <= encoding.keys()
    if not is_whole or encoding["kind"] not in list(KINDS):
        raise InputError(f"{source}: its record of the encoder is damaged. Embed the data again.")
    return encoding


def n_cells(encoding: Encoding | None) -> int:
    """Count the cells of a picture's bag, or give 0. Its last instance is the whole picture."""
    return int((encoding or {}).get("grid", 0)) ** 2


def as_metadata(encoding: Encoding) -> dict[bytes, str]:
    return {_METADATA_KEY: json.dumps(encoding)}


def describe_difference(own: Encoding, usual: Encoding) -> str:
    """Say what one encoding has in place of another's, or nothing if their features are alike.

    A network is known by its weights, since a folder that holds it may have any name.
    """
    if own["kind"] != usual["kind"]:
        return f"{own['kind']} and not {usual['kind']}"
    keys = [key for key in usual | own if key not in ("network", "weights")]
    differences = [
        f"{key} {own.get(key)} and not {usual.get(key)}"
        for key in keys
        if own.get(key) != usual.get(key)
    ]
    if own["weights"] != usual["weights"]:
        is_namesake = own["network"] == usual["network"]
        network = f'the network "{own["network"]}" and not "{usual["network"]}"'
        differences.append(f'other weights of "{own["network"]}"' if is_namesake else network)
    return ", and ".join(differences)


def require_same_encoding(own: Encoding | None, trained: Encoding | None, source: str) -> None:
    """Refuse a file whose features were made otherwise than those of training."""
    if trained and not own:
        warn_of_data(
            f"{source} does not say how it was embedded, so it cannot be checked against the "
            "shards of training. To be sure, embed it again."
        )
    elif own and trained and (difference := describe_difference(own, trained)):
        raise InputError(
            f"{source} was embedded otherwise than the shards of training, with {difference}. "
            "Embed it again with the settings of those."
        )


def embedding_hint(trained: Encoding | None, kind: str) -> str:
    """Tell how samples of this kind get to a model that was trained on their shards."""
    if not trained or trained["kind"] != kind:
        return ""
    return f" The model takes shards of {kind}. Make them with `raymiml embed`, as for training."
