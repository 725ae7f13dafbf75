"""Random data sets in random forms come back as they were, or are refused."""

import csv
import json
import os
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd

from raymiml import read_dataset
from raymiml.core.errors import InputError
from tests.data.readers.helpers import follow

LABELS = ["owl", "night", "stop", "group", "Barn Swallow", "Käuzchen", "bag", "date", "x1", "it's"]
ID_COLUMNS = ["id", "recording", "Take", "file_path", "ImageID", "name"]


def label_columns(rng, names, Y):
    """Write Y as columns of cells in some form, with the sample of each row."""
    form = rng.choice(["marks", "cell", "two cells", "row per label", "confidence"])
    lists = [[name for name, y in zip(names, row, strict=True) if y] for row in Y]
    samples = list(range(len(Y)))
    if form == "marks":
        no, yes = [("0", "1"), ("-1", "1"), ("", "x"), ("FALSE", "TRUE"), ("0.0", "1.0")][
            rng.integers(5)
        ]
        return form, samples, {n: [yes if y else no for y in Y[:, j]] for j, n in enumerate(names)}
    join = [";".join, "|".join, ", ".join, repr, json.dumps][rng.integers(5)]
    if form == "cell":
        column = rng.choice(["labels", "Tags", "birds", "Finding Labels"])
        return form, samples, {column: list(map(join, lists))}
    if form == "two cells":
        first, rest = ["".join(x[:1]) for x in lists], [join(x[1:]) for x in lists]
        return form, samples, {"primary_label": first, "secondary_labels": rest}
    if form == "row per label":
        pairs = [(n, name) for n in samples for name in lists[n] or [""]]
        return form, [n for n, _ in pairs], {"species": [name for _, name in pairs]}
    cells = {"LabelName": names * len(Y), "Confidence": [str(int(y)) for y in Y.flat]}
    return form, np.repeat(samples, len(names)).tolist(), cells


def save(rng, stem, columns, may_lack_header):
    suffix = rng.choice([".csv", ".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet"])
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    rows = rows if may_lack_header and rng.random() < 0.4 else [list(columns), *rows]
    path = Path(stem + suffix)
    if suffix == ".parquet":
        pd.DataFrame(columns).to_parquet(path)
    elif suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif "json" in suffix:
        path.write_text(
            json.dumps(records) if suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    else:
        with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
            file.write(
                rng.choice(["", "", "Survey of May\n\n", "# exported, with thanks\n# by hand\n"])
            )
            csv.writer(
                file, delimiter="\t" if suffix == ".tsv" else rng.choice([",", ";"])
            ).writerows(rows)
    return str(path)


def write_random_set(rng):
    """Write a data set into the current folder. Return its reader's arguments, and its content."""
    kind, n_samples = rng.choice(["bags", "vectors", "pictures"]), rng.integers(6, 14)
    names = rng.choice(LABELS, rng.integers(2, 5), replace=False).tolist()
    Y = rng.random((n_samples, len(names))) < 0.45
    Y[0], Y[1], Y[2] = True, False, np.arange(len(names)) == 0
    ids, key = [f"s{n:02}" for n in range(n_samples)], str(rng.choice(ID_COLUMNS))
    form, labelled, cells = label_columns(rng, names, Y)
    if kind == "pictures":
        folder, ending = rng.choice([".", "photos", "part/images"]), rng.choice(["", ".jpg"])
        Path(folder).mkdir(parents=True, exist_ok=True)
        X = [os.path.abspath(f"{folder}/{name}.jpg") for name in ids]
        for picture in X:
            Path(picture).touch()
        columns = {key: [ids[n] + ending for n in labelled], **cells}
        return save(rng, "d", columns, form == "cell" and bool(ending)), {}, X, names, Y
    sizes = rng.integers(1, 4, n_samples) if kind == "bags" else np.ones(n_samples, int)
    sizes[0] += kind == "bags"
    X = [rng.normal(size=(size, 3)).round(5).tolist() for size in sizes]
    samples, rows = np.repeat(range(n_samples), sizes), [row for bag in X for row in bag]
    columns = {key: [ids[n] for n in samples]}
    if rng.random() < 0.3:
        columns["embedding"] = list(map(json.dumps, rows))
    else:
        columns |= {f"f{n}": [row[n] for row in rows] for n in range(3)}
    if form in ("marks", "cell", "two cells") and rng.random() < 0.5:
        columns |= {name: [column[n] for n in samples] for name, column in cells.items()}
        return save(rng, "d", columns, False), {}, X, names, Y
    second = {key: [ids[n] for n in labelled], **cells}
    labels = save(rng, "y", second, form in ("cell", "row per label"))
    return save(rng, "d", columns, False), {"labels": labels}, X, names, Y


def is_same(data, X, names, Y):
    found = data.X if data.kind == "pictures" else [np.atleast_2d(x).tolist() for x in data.X]
    if found != X or sorted(data.label_names or ()) != sorted(names):
        return False
    return np.array_equal(data.Y[:, [data.label_names.index(name) for name in names]], Y)


def outcome(seed):
    path, keywords, *content = write_random_set(np.random.default_rng(seed))
    with warnings.catch_warnings(action="ignore"):
        try:
            data = read_dataset(path, **keywords)
        except InputError as error:
            is_mended = any(is_same(data, *content) for data in follow(error))
            return "read as advised" if is_mended else "refused"
    if is_same(data, *content):
        return "read"
    return "no labels" if data.Y is None else f"misread {seed}"


def test_random_forms_give_the_data_or_say_why_not(tmp_path, monkeypatch):
    outcomes = Counter()
    for seed in range(300):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        outcomes[outcome(seed)] += 1
    assert outcomes.keys() <= {"read", "read as advised", "refused", "no labels"}
    assert outcomes["read"] + outcomes["read as advised"] > 0.95 * outcomes.total(), outcomes
