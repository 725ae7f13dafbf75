import pytest

from raymiml.config.job import load_job, parse_override


def load(tmp_path, text, *changes):
    (tmp_path / "job.yaml").write_text(text)
    return load_job(tmp_path / "job.yaml", map(parse_override, changes))


def test_values_take_the_type_of_their_setting(tmp_path):
    job = load(
        tmp_path, "data: {labels: [no, 007], id: 1}\nmodel: {method: imimlc, base_cost: 1e-4}"
    )
    assert (job.data.labels, job.data.id, job.model["base_cost"]) == (["no", "007"], "1", 1e-4)


def test_set_overrides_one_key_under_either_name(tmp_path):
    text = "model: {method: imimlc, subset_size: 2, d: 7}\nsplit:\n"
    job = load(tmp_path, text, "model.k=4", "split.test=0")
    assert (job.model["subset_size"], job.model["n_subtasks"]) == (4, 7)
    assert (job.split.test, job.split.validation) == (0, 0.2)


def test_paths_start_at_the_job_file_unless_they_come_from_a_flag(tmp_path):
    job = load(tmp_path, "data: {train: a.arff, labels: a.xml, test: b.arff}", "data.test=c.arff")
    assert (job.data.train, job.data.labels) == (f"{tmp_path}/a.arff", f"{tmp_path}/a.xml")
    assert job.data.test == "c.arff"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: {}", 'Did you mean "model"'),
        ("model: {method: imimlc, band: [1]}", "must be a list of 2 values or 'auto'"),
        ("model: {method: imimlc, threshold: {}}", "a mapping with 1 key"),
        ("k: 4", 'Did you mean "model.k"'),
        ("model: {n_subtask: 4}", 'Did you mean "n_subtasks"'),
        ("resources: {workers: 4}", 'Did you mean "n_workers"'),
        ("resources: {n_workers: 0}", "n_workers is 0"),
        ("model: {method: imiml}", 'model.method is "imiml". Did you mean "imimlc"'),
        ("model: {k: 2, subset_size: 3}", "one setting"),
        ("split: {test: 20}", "split.test is '20'. It must be less than 1"),
        ("split: 0.2", "section of keys"),
        ("seed: 1\nseed: 2", 'line 2.*"seed" is given twice'),
        ("data:\n\ttrain: x", "line 2: this is not valid YAML"),
        ("seed: !!python/name:os.sep", "not valid YAML"),
        ("- seed", "holds sections"),
    ],
)
def test_a_mistake_fails_at_once(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)
