"""Predict a Ray Dataset lazily, a batch at a time."""

from itertools import compress
from typing import Any

import pyarrow as pa
from scipy.special import expit

from raymiml.cluster import capacity, gpus
from raymiml.cluster.gpu_pool import on_actors
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError
from raymiml.core.progress import run_silently
from raymiml.data.dataset import has_row_numbers
from raymiml.data.readers import native
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.reader import SOURCE, with_plain_lists
from raymiml.estimators.fitted import FittedModel


def predict_dataset(model: FittedModel, dataset: Any, resources: Resources) -> Any:
    if (kind := model.schema.sample_kind).encoder and model.gains_from_gpu:
        resources = capacity.with_gpu(resources)
    return on_actors(dataset, _BlockPredictor, model, kind.batch_size, resources)


class _BlockPredictor:
    def __init__(self, model: FittedModel) -> None:
        self._model = model

    def __call__(self, block: pa.Table) -> pa.Table:
        gpus.prepare_worker()
        model, block, names = self._model, with_plain_lists(block), self._model.schema.label_names
        kept = {k: v for k, v in model.reader_options.items() if k in ("id", "text")}
        kept = {key: name for key, name in kept.items() if name in block.column_names}
        options = ReadOptions(
            schema=model.schema,
            samples_only=True,
            training_medians=None if (medians := model.medians) is None else lambda: medians,
        ).with_keywords(**kept, gaps=model.reader_options.get("gaps"))
        if model.schema.kind == "bags" and not native.is_native(block.schema, options):
            raise InputError(
                f'Blocks may cut a bag, so {SOURCE} needs each in one row of "instances".'
            )
        data = run_silently(read_with, block, options)
        if has_row_numbers(data) and "id" not in block.column_names:
            raise InputError(f'Rows may change their order, so {SOURCE} needs a column "id".')
        predictions = run_silently(model.predict, data)
        labels = [list(compress(names, row)) for row in predictions.labels]
        columns = {f"p_{name}": expit(predictions.logits[:, n]) for n, name in enumerate(names)}
        id_column = kept.get("id", "id")
        has_own_ids = id_column in block.column_names and len(block) == len(data)
        ids = block[id_column] if has_own_ids else data.ids
        return pa.table({"id": ids, "labels": pa.array(labels, pa.list_(pa.string())), **columns})
