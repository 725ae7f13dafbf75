"""Fit and score one set for `imimlc_release`, through names that every release has."""

import json
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from sklearn.model_selection import StratifiedKFold

import raymiml
from benchmarks import protocol, synthetic
from raymiml import IMIMLC, LabeledData, evaluate, read_dataset


def splits(folder: Path, name: str, n_splits: int) -> Iterator[tuple[LabeledData, LabeledData]]:
    if name == "generated":
        train, test = (synthetic.long_tailed(synthetic.WIDE, 5000, seed) for seed in (0, 1))
        yield train, test
    elif binary := list(folder.glob(f"binary_bags/{name}.*")):
        data = read_dataset(binary[0], labels="label")
        for rows, others in StratifiedKFold(10, shuffle=True, random_state=0).split(data.Y, data.Y):
            yield data[rows], data[others]
    else:
        data = protocol.load(folder / "bags", name)
        yield from (protocol.fit_and_test(data, seed, 0.8) for seed in range(n_splits))


def main(folder: str, name: str, n_splits: str) -> None:
    warnings.simplefilter("ignore")
    # Neither version is charged for its imports.
    IMIMLC().fit(synthetic.long_tailed(synthetic.Shape(4, 2, 0.5, 2), 20, 0))
    rows = []
    for seed, (train, test) in enumerate(splits(Path(folder), name, int(n_splits))):
        started = time.process_time()
        model = IMIMLC(random_state=seed).fit(train)
        seconds, scores = time.process_time() - started, evaluate(model, test)
        rows.append([*(scores[key] for key in ("auc_macro", "f1_micro", "accuracy")), seconds])
    print(json.dumps({"code": raymiml.__file__, "rows": rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
