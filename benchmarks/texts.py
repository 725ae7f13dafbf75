"""Either method on the abstracts of Hallmarks of Cancer, scored by abstract and by sentence."""

from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq

from benchmarks import output, protocol
from raymiml import IMIMLC, CoASL, LabeledData, read_dataset
from raymiml.estimators.base import fitted_model
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import encode
from raymiml.evaluation import metrics

Sentences = dict[str, list[tuple[str, list[str]]]]


def score_sentences(test: LabeledData, scores: list[np.ndarray], known: Sentences) -> float | None:
    """Give each annotated sentence the scores of our sentence that overlaps it most."""
    marks, own_scores = [], []
    for name, text, own in zip(test.ids, test.X, scores, strict=True):
        spans, end = np.array(text.spans), 0
        for sentence, labels in known[name]:
            end = (start := text.index(sentence, end)) + len(sentence)
            overlaps = np.minimum(spans[:, 1], end) - np.maximum(spans[:, 0], start)
            marks.append([label in labels for label in test.label_names])
            own_scores.append(own[overlaps.argmax()])
    return metrics.mean_average_precision(np.array(marks, dtype=float), np.array(own_scores))


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with the two Parquet files.")
@click.option("--method", type=click.Choice(["imimlc", "coasl"]), default="imimlc")
@click.option("--splits", default=5, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--encoder", default="auto", show_default=True)
def main(data: Path, method: str, splits: int, first_seed: int, encoder: str) -> None:
    abstracts, known = read_dataset(data / "abstracts.parquet", text="text"), defaultdict(list)
    for row in pq.read_table(data / "sentences.parquet").sort_by("position").to_pylist():
        known[row["id"]].append((row["text"].strip(), row["labels"]))
    rows = []
    for seed in range(first_seed, first_seed + splits):
        train, test = protocol.fit_and_test(abstracts, seed, 0.8)
        estimator = IMIMLC if method == "imimlc" else CoASL
        model = fitted_model(estimator(encoder=encoder, random_state=seed).fit(train))
        assert model.encoder
        bags = encode(model.encoder, test, FitContext())
        scores = model.predict(bags).metrics(test.Y)
        instances = model.predict_instances(bags)
        if_known = [own * marks for own, marks in zip(instances, test.Y, strict=True)]
        by_sentence = instances, model.explain(bags), if_known
        rows.append(
            [
                scores["map"],
                scores["f1_micro"],
                *(score_sentences(test, s, known) for s in by_sentence),
            ]
        )
    output.print_machine("torch", "transformers")
    by_sentence_titles = "Sentences: `predict_instances`", "`explain`", "In the right abstracts"
    output.print_header(["mAP", "Micro F1", *by_sentence_titles])
    output.print_row(output.mean_and_deviation(column) for column in zip(*rows, strict=True))


if __name__ == "__main__":
    main()
