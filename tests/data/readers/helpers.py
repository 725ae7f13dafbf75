"""Show what a reader made of a file, and follow the commands that its messages print."""

import os
import shlex
import warnings

import numpy as np

from raymiml import read_dataset
from raymiml.cli import flags
from raymiml.cli.commands import inspect


def tags(data):
    """Give each sample's labels as text, with ? after one that was not checked."""
    return [
        " ".join(
            name + "?" * bool(np.isnan(mark))
            for name, mark in sorted(zip(data.label_names, row, strict=True))
            if mark != 0
        )
        for row in data.Y
    ]


def paths(data):
    return [os.path.relpath(path) for path in data.X]


def quietly(*arguments, **keywords):
    with warnings.catch_warnings(action="error"):
        return read_dataset(*arguments, **keywords)


def commands(message):
    return [shlex.split(x) for x in str(message).splitlines() if x.startswith("    raymiml ")]


def follow(message):
    """Read the file as each `raymiml inspect` command in a message does."""
    found = []
    for _, verb, *arguments in commands(message):
        assert verb == "inspect"
        options = inspect.make_context("inspect", arguments).params
        path, _ = options.pop("data"), options.pop("as_json")
        with warnings.catch_warnings(action="ignore"):
            found.append(flags.split_reader_options(options)[0].read(path))
    return found
