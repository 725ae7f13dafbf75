"""raymiml within a user's own Ray program."""

import numpy as np
import pytest
import ray
from ray import tune

from raymiml import IMIMLC, CoASL
from tests.helpers import separable_bags, separable_vectors, write_shards

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]


def assert_predicts_alike(model, dataset, data):
    predicted = model.predict_dataset(dataset)
    assert not isinstance(predicted, ray.data.dataset.MaterializedDataset)
    table = predicted.to_pandas().set_index("id").loc[data.ids]
    found = table[[f"p_{name}" for name in data.label_names]].to_numpy(float)
    np.testing.assert_allclose(found, model.predict_proba(data), atol=1e-4)
    assert list(map(len, table.labels)) == model.predict(data).sum(axis=1).tolist()


def test_imimlc_takes_a_dataset_of_bags_from_parquet(tmp_path):
    dataset = ray.data.read_parquet(write_shards(tmp_path / "shards", data := separable_bags()))
    model = IMIMLC(random_state=0).fit(dataset)
    expected = IMIMLC(random_state=0).fit(data).predict_proba(data)
    np.testing.assert_allclose(model.predict_proba(data), expected, atol=1e-4)
    assert_predicts_alike(model, dataset, data)
    with pytest.raises(ray.exceptions.RayTaskError, match='needs a column "id"'):
        model.predict_dataset(dataset.drop_columns(["id"])).take_all()


def test_coasl_takes_a_dataset_of_numpy_vectors():
    data = separable_vectors()
    rows = [
        {"id": name, "features": x, "labels": [data.label_names[n] for n in np.flatnonzero(y)]}
        for name, x, y in zip(data.ids, data.X, data.Y, strict=True)
    ]
    dataset = ray.data.from_items(rows, override_num_blocks=3)
    settings = {"n_epochs": 4, "hidden_size": 16, "random_state": 0}
    model = CoASL(**settings).fit(dataset)
    expected = CoASL(**settings).fit(data).predict_proba(data)
    np.testing.assert_allclose(model.predict_proba(data), expected, atol=1e-4)
    assert_predicts_alike(model, dataset, data)


def test_a_users_tuner_gets_each_epoch_and_stops_trials(tmp_path):
    data = separable_vectors()

    def trial(config):
        CoASL(n_epochs=12, blend=False, random_state=0, **config).fit(data, callback=tune.report)

    asha = tune.schedulers.ASHAScheduler("epoch", "map", "max", grace_period=3, reduction_factor=2)
    results = tune.Tuner(
        trial,
        param_space={"learning_rate": tune.grid_search([1e-2, 1e-9]), "m": 0.1},
        tune_config=tune.TuneConfig(scheduler=asha, max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert [result.metrics["epoch"] for result in results] == [12, 3]
