"""surface.txt is a snapshot of the documented names, so that none changes by accident.

After a change on purpose, give the step in CHANGELOG.md, and run this module to write it again.
"""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import raymiml
from raymiml import read_dataset
from raymiml.cli import main
from raymiml.config.job import Job
from raymiml.estimators.registry import METHODS
from raymiml.estimators.settings import SHORT_NAMES, default_settings
from raymiml.evaluation.metrics import METRICS
from raymiml.runs.comparison.candidates import BASELINES
from tests.helpers import ROOT, separable_bags

SNAPSHOT = Path(__file__).with_name("surface.txt")


def choices(annotation):
    """The texts that a Literal, however nested, allows."""
    if isinstance(annotation, str):
        return [annotation]
    return [text for part in get_args(annotation) for text in choices(part)]


def parameters(name, function):
    yield name
    hints = get_type_hints(function.__init__) if inspect.isclass(function) else {}
    given = inspect.signature(function).parameters.values()
    public = [p for p in given if p.name[0] != "_" and p.name != "self"]
    for place, p in enumerate(public):
        where = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {place}"
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{name}: {p.name}{default} ({where})"
        yield from (f"{name}: {p.name} takes {text}" for text in choices(hints.get(p.name)))


def python_surface():
    for name in raymiml.__all__:
        exported = getattr(raymiml, name)
        yield from parameters(name, exported)
        for key, member in inspect.getmembers(exported) if inspect.isclass(exported) else ():
            function = getattr(member, "fget", member)
            is_ours = str(getattr(function, "__module__", "")).startswith("raymiml")
            if key[0] != "_" and is_ours and not key.endswith("_request"):
                yield from parameters(f"{name}.{key}", function)


def attribute_surface():
    data = separable_bags(20)
    yield from (f"LabeledData.{name}" for name in vars(data) if name[0] != "_")
    for model in (raymiml.IMIMLC("paper"), raymiml.CoASL(n_epochs=1)):
        fitted = (name for name in vars(model.fit(data)) if name[0] != "_" == name[-1])
        yield from (f"{type(model).__name__}.{name}" for name in fitted)


def command_surface():
    for verb, command in main.commands.items():
        for p in command.params:
            yield from (f"raymiml {verb} {o}{' (required)' * p.required}" for o in p.opts)


def job_surface(owner=Job, prefix="job "):
    hints = get_type_hints(owner)
    for field in fields(owner):
        hint, key = hints[field.name], prefix + field.name
        if section := next(filter(is_dataclass, (hint, *get_args(hint))), None):
            yield from job_surface(section, f"{key}.")
        else:
            yield f"{key} = {field.default!r}" if "MISSING" not in repr(field.default) else key
            yield from (f"{key} takes {text}" for text in choices(hint))


def surface():
    yield from (*python_surface(), *attribute_surface(), *command_surface(), *job_surface())
    yield from (f"job compare.rivals takes {name}" for name in BASELINES)
    for spec in METHODS.values():
        yield f"job model.method takes {spec.name}"
        yield from (
            f"job model.{k} stands for {name}"
            for k, name in SHORT_NAMES.items()
            if name in default_settings(spec.estimator)
        )
    yield from (f"metric {name}" for name in METRICS)


def test_the_documented_names_are_those_of_the_snapshot():
    assert set(surface()) == set(SNAPSHOT.read_text().splitlines())


def test_the_manual_has_every_name_of_the_snapshot():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    words = set(re.findall(r"-*\w[\w-]*", "\n".join(page.read_text() for page in pages)))
    # A reader's option is listed once, for its flag, its key and its keyword.
    words |= {f"--{word.replace('_', '-')}" for word in inspect.signature(read_dataset).parameters}
    names = re.sub(
        r" = .*| \(.*| takes| stands for|^(job|metric)", "", SNAPSHOT.read_text(), flags=re.M
    )
    assert set(re.findall(r"-*\w[\w-]*", names)) - words == set()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in dict.fromkeys(surface())))
