"""A run's annotators.csv: how many votes each annotator cast, and how reliably."""

import pyarrow as pa

from raymiml.runs.inputs.data_splits import DataSplits


def annotators_table(splits: DataSplits) -> pa.Table | None:
    """Make the table of the training file's votes, or else a held-out file's, if there are any."""
    found = next(filter(None, (data.origin.annotators for data in splits.by_name().values())), None)
    if found is None:
        return None
    columns = {
        "annotator": found.names,
        "n_votes": found.n_votes,
        "sensitivity": pa.array(found.sensitivity.round(4), from_pandas=True),
        "specificity": pa.array(found.specificity.round(4), from_pandas=True),
    }
    return pa.table(columns)
