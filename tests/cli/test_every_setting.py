"""Every setting of a job gets a value other than its default, through the command line."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import soundfile
import torch

from raymiml import load_model, read_dataset, run
from raymiml.cli import flags, main
from raymiml.config.job import CompareSection, Job, as_arguments, load_job
from raymiml.config.search_section import SearchSection
from raymiml.estimators.registry import METHODS
from raymiml.estimators.settings import default_settings
from tests import media
from tests.encoders.networks import write_perch
from tests.helpers import cli, refused, trials, write_pictures

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")

BATS = {
    "data.train": "bats/list.csv",
    "model.encoder": "test_resnet",
    "model.pretrained": False,
    "model.band": [15000, 120000],
    "model.window": 0.1,
    "model.hop": 0.1,
    "model.exclusive": True,
    "model.threshold": {"recall": 0.9},
}
PERCH = {
    "data.train": "bats/list.csv",
    "model.encoder": "perch.onnx",
    "model.sample_rate": 32000,
}
IMIMLC = {
    "model.method": "imimlc",
    "model.recipe": "paper",
    "model.subset_size": 2,
    "model.n_subtasks": 2,
    "model.n_components": 1,
    "model.kernel_gamma": 0.25,
    "model.base_cost": 5,
    "model.threshold_cost": 2,
    "model.rank": 8,
}
COASL = {
    "model.method": "coasl",
    "model.selection": "sample",
    "model.blend": False,
    "model.forget_rate": 0.1,
    "model.ramp_epochs": 1,
    "model.gamma_pos": 1,
    "model.gamma_neg": 2,
    "model.margin": 0.1,
    "model.hidden_size": 8,
    "model.dropout": 0.1,
    "model.n_epochs": 1,
    "model.batch_size": 8,
    "model.learning_rate": 0.01,
    "model.weight_decay": 0.001,
    "model.ema_decay": 0.9,
    "model.keep": "last",
    "model.validation_fraction": 0.25,
}
PICTURES = {
    "data.train": "list.csv",
    "data.root": "pictures",
    "split.validation": 0,
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.image_size": 16,
    "model.pixel_range": [100, 4000],
    "model.augment": False,
    "model.freeze_backbone": False,
    "model.mixed_precision": False,
    "model.compile": True,
    "model.sync_batch_norm": True,
}
TABLE = {
    "data.train": "train.xlsx",
    "data.validation": "validation.xlsx",
    "data.test": "test.xlsx",
    "data.sheet": "calls",
    "data.header": True,
    "data.id": "clip",
    "data.group": "night",
    "data.features": ["low", "high"],
    "data.gaps": "median",
    "data.labels": "votes.csv",
    "data.label_columns": ["heard"],
    "data.annotator": "listener",
    "data.separator": "+",
    "data.no_label": ["silence", "wind"],
    "data.blank": "unchecked",
    "data.minus_one": "unchecked",
    "data.trusted": ["checked.csv"],
    "data.min_labels": 1,
    "data.subsample": 0.9,
    "noise.kind": "missing",
    "noise.rate": 0.1,
    "seed": 3,
    "report_details": True,
    "resources.n_workers": 2,
    "resources.cpus_per_worker": 2,
    "resources.gpus_per_worker": 1,
    "resources.min_workers": 2,
    "resources.storage_path": "s3://bucket/checkpoints",
    "resources.wait_seconds": 60,
}
TEXTS = {"data.train": "texts.csv", "data.text": "body", "model.encoder": "./bert"}
SEARCH = {
    "split.test": 0.25,
    "search.metric": "map",
    "search.algorithm": "random",
    "search.n_trials": 3,
    "search.seconds": 3600,
    "search.n_parallel": 2,
    "search.early_stopping": False,
    "search.space": {
        "band": [[15000, 120000], [20000, 100000], "auto"],
        "threshold": [{"recall": 0.8}, {"precision": 0.8}, 0.5, "f1_macro"],
    },
}
FOLDS = {"split.n_folds": 2}
COMPARE = FOLDS | {
    "compare.n_repeats": 1,
    "compare.rivals": ["frequency"],
    "compare.models": {"narrow": {"band": [20000, 100000], "threshold": {"precision": 0.8}}},
}
OF_IMIMLC = default_settings(METHODS["imimlc"].estimator)
RUNS = {
    "train bats": BATS | IMIMLC,
    "audit bats": BATS | IMIMLC | FOLDS | {"model.recipe": "auto"},
    "tune bats": BATS | IMIMLC | SEARCH,
    "compare bats": BATS | IMIMLC | COMPARE,
    "train bats with Co-ASL": BATS | COASL,
    "tune bats with Co-ASL": BATS | COASL | SEARCH,
    "train with Perch": PERCH | IMIMLC,
    "train Co-ASL with Perch": PERCH | COASL,
    "train IMIMLC on pictures": IMIMLC
    | {
        key: PICTURES[key]
        for key in PICTURES
        if not key.startswith("model.") or key[6:] in OF_IMIMLC
    }
    | {"model.encoder": "test_vit"},
    "train pictures": COASL | PICTURES,
    "train frozen pictures": COASL | PICTURES | {"model.freeze_backbone": True},
    "train table": IMIMLC | TABLE,
    "audit table": IMIMLC | TABLE | FOLDS,
    "train texts": IMIMLC | TEXTS,
}
# The verb sets the task, all runs set ray, and tracking has tests of its own.
ELSEWHERE = {"task", "ray", "tracking"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("settings"), np.random.default_rng(0)
    (folder / "bats").mkdir()
    lines = ["file,species"]
    for number in range(20):
        name, pitch = [("noctule", 25_000), ("pipistrelle", 55_000)][number % 2]
        call = np.sin(2 * np.pi * pitch * np.arange(25_600) / 256_000) * np.hanning(25_600) ** 20
        noise = rng.normal(size=len(call)) / 100
        soundfile.write(folder / f"bats/{number}.wav", call / 4 + noise, 256_000)
        lines.append(f"{number}.wav,{name}")
    (folder / "bats/list.csv").write_text("\n".join(lines))
    write_pictures(folder / "pictures", 20).rename(folder / "list.csv")
    texts = media.texts(20)
    tags = (";".join(np.array(texts.label_names)[row == 1]) for row in texts.Y)
    rows = (f"{text},{own}" for text, own in zip(texts.X, tags, strict=True))
    (folder / "texts.csv").write_text("\n".join(["body,tags", *rows]))
    media.write_text_encoder(folder / "bert")
    write_perch(folder / "perch.onnx")
    write_table(folder, rng)
    return folder


def write_table(folder, rng):
    heard = ["owl", "wren", "owl+wren", "silence", "wind"]
    for name, numbers in {"train": (0, 40), "validation": (40, 55), "test": (55, 70)}.items():
        book = openpyxl.Workbook()
        (sheet := book.create_sheet("calls")).append(["clip", "night", "low", "high", "gain"])
        for n in range(*numbers):
            low, high, gain = rng.normal(size=3) + 4 * np.array(
                [n % 5 in (0, 2), n % 5 in (1, 2), 0]
            )
            sheet.append([f"c{n}", f"night{n // 5}", low if n % 9 else None, high, gain])
        book.save(folder / f"{name}.xlsx")
    votes = (f"c{n},{who},{heard[(n + (n % 7 == who)) % 5]}" for n, who in np.ndindex(70, 3))
    (folder / "votes.csv").write_text("\n".join(["clip,listener,heard", *votes]))
    (folder / "checked.csv").write_text("clip,owl,wren\nc0,1,0\nc1,0,1\nc2,1,-1")


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    # Compiling takes a minute and a C++ compiler.
    with torch.compiler.set_stance("force_eager"):
        yield


def as_flags(settings):
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    return ["--ray=off", *(f"--set={key}={text}" for key, text in texts.items())]


def flat(job):
    found = {}
    for name, value in asdict(job).items():
        found |= (
            {f"{name}.{k}": v for k, v in value.items()} if type(value) is dict else {name: value}
        )
    return found


def beside_folder(value):
    """Write the absolute paths of a stored job as the runs above give them."""
    text = json.dumps(value).replace(f"{Path.cwd()}/bert", "./bert")
    return json.loads(text.replace(f"{Path.cwd()}/", ""))


@pytest.mark.parametrize("method", METHODS)
def test_no_setting_is_left_out(method):
    model = {"method": None} | default_settings(METHODS[method].estimator)
    defaults = flat(Job(model=model, search=SearchSection(), compare=CompareSection()))
    changed = {
        key
        for settings in RUNS.values()
        for key, value in settings.items()
        if value != defaults.get(key)
        if not key.startswith("model.") or settings["model.method"] == method
    }
    assert changed | ELSEWHERE == set(defaults)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_takes_its_settings_keeps_them_and_resumes(name, tmp_path):
    verb, settings = name.split()[0], RUNS[name]
    cli(verb, *as_flags(settings), "-o", tmp_path)
    stored = beside_folder(flat(load_job(tmp_path / "job.yaml")))
    # These hold settings in turn, which stay text until a trial or a variant is made of them.
    plain = settings.keys() - {"search.space", "compare.models"}
    assert {key: stored[key] for key in plain} == {key: settings[key] for key in plain}
    for same in (as_flags(settings), ["--job", tmp_path / "job.yaml"]):
        assert "already finished" in cli(verb, *same, "-o", tmp_path, "--resume").stderr
    if verb == "tune":
        assert {trial["status"] for trial in trials(tmp_path)} == {"done"}
        settings = beside_folder(flat(load_job(tmp_path / "best.yaml")))
        assert all(settings[f"model.{key}"] in own for key, own in SEARCH["search.space"].items())
    if verb in ("train", "tune"):
        parameters = beside_folder(load_model(tmp_path).get_params())
        kept = {f"model.{key}": value for key, value in parameters.items()}
        assert all(kept[key] == settings[key] for key in kept.keys() & settings.keys())
        own = [f"--{key}={v}" for key in ("root", "sheet") if (v := settings.get(f"data.{key}"))]
        output = "-o", tmp_path / "predictions.csv", "--ray=off"
        cli("predict", tmp_path, settings["data.train"], *own, *output)


def test_a_comparison_that_began_in_python_resumes_from_its_job_file(tmp_path):
    job = {"ray": "off"}
    for key, value in RUNS["compare bats"].items():
        section, name = key.split(".")
        job.setdefault(section, {})[name] = value
    run(job, tmp_path)
    command = "compare", "--job", tmp_path / "job.yaml", "-o", tmp_path, "--resume"
    assert "already finished" in cli(*command).stderr
    assert "have changed" in refused(*command, "--set=compare.models.narrow.band=[1, 2]")


@pytest.mark.parametrize("name", ["train bats", "train table"])
def test_the_command_that_an_audit_prints_has_its_settings(name):
    def parse(arguments):
        options = main.commands["train"].make_context("train", [*arguments, "-o", "run"]).params
        del options["output"], options["resume"]
        return flags.make_job(**options)

    job = parse(as_flags(RUNS[name]))
    assert beside_folder(flat(parse(as_arguments(job, "imimlc")))) == flat(job)


def test_embed_takes_the_encoders_settings(tmp_path):
    cli("embed", *as_flags(BATS), "-o", tmp_path / "shards")
    cli("train", tmp_path / "shards", *as_flags(IMIMLC), "-o", tmp_path / "run")
    other = BATS | {"model.band": [20000, 100000]}
    cli("embed", *as_flags(other), "-o", tmp_path / "other")
    ours, others = (read_dataset(tmp_path / name).X[0] for name in ("shards", "other"))
    assert not np.allclose(ours, others)
