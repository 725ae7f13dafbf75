"""Write docs/api.md from the public docstrings: `make docs`. A test keeps the two the same."""

import inspect
import re

import raymiml
from raymiml.estimators.base import Estimator
from tests.helpers import ROOT

PAGE = ROOT / "docs/api.md"
LEAD = """# API reference

The public API is the names that `raymiml` exports. A mistake in data or settings raises
`ValueError`, or `FileNotFoundError`, before any work starts.

`IMIMLC` and `CoASL` follow scikit-learn, so `clone` and `GridSearchCV` work, and a fitted one has
`classes_` and `n_features_in_`. A pickled estimator is only for the version that made it, while
every later release loads the file of `save`. An estimator
runs in the calling process unless it is given `Resources` or a Ray Dataset.

`make docs` writes this page from the docstrings.
"""
ORDER = ["read_dataset", "LabeledData", "Texts", "IMIMLC", "CoASL"]


def signature(name, public):
    given = inspect.signature(public).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in given if p.name[0] != "_" and p.name != "self"]
    text = re.sub(r"<factory>", "...", str(inspect.Signature(shown)))
    return f"`{name}{text}`"


def as_table(heading, body):
    """Turn a section's "name : type" lines and their indented texts into rows."""
    rows = []
    for entry in re.split(r"\n(?=\S)", body.strip()):
        first, *rest = entry.splitlines()
        name, _, kind = first.rpartition(" : ")
        rows.append([f"`{name}`" if name else "", kind, " ".join(map(str.strip, rest))])
    if heading == "Returns":
        return f"Returns: {rows[0][1]}. {rows[0][2]}".strip()
    lines = [[heading.removesuffix("s"), "Type", "Meaning"], ["---"] * 3, *rows]
    return "\n".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in lines
    )


def describe(title, name, public):
    text, *sections = re.split(r"\n+(\w+)\n-{3,}\n", inspect.getdoc(public))
    parts = [title, signature(name, public), text]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        parts.append(f"```pycon\n{body}\n```" if heading == "Examples" else as_table(heading, body))
    return "\n\n".join(parts)


def render():
    names = [*ORDER, *sorted(set(raymiml.__all__) - set(ORDER), key=str.lower)]
    parts = [describe(f"## {name}", name, getattr(raymiml, name)) for name in names]
    methods = [
        describe(f"### {name}", name, method)
        for name, method in vars(Estimator).items()
        if inspect.isfunction(method) and name[0] != "_" and not name.endswith("_request")
    ]
    parts[len(ORDER) : len(ORDER)] = ["## Methods of both estimators", *methods]
    return "\n\n".join([LEAD.strip(), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
