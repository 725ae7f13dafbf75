"""The docstrings of the public names list their parameters, and their examples run."""

import doctest
import inspect

import pytest

import raymiml
from tests import api_reference


def public_callables():
    for name in raymiml.__all__:
        yield pytest.param(getattr(raymiml, name), id=name)
    for name, method in vars(raymiml.IMIMLC.__base__).items():
        if inspect.isfunction(method) and name[0] != "_" and not name.endswith("_request"):
            yield pytest.param(method, id=name)


@pytest.mark.parametrize("public", list(public_callables()))
def test_every_parameter_is_documented(public):
    listed = inspect.getdoc(public).partition("Parameters\n----------\n")[2].splitlines()
    documented = {n for line in listed if " : " in line for n in line.split(" : ")[0].split(", ")}
    names = {name for name in inspect.signature(public).parameters if name[0] != "_"}
    assert names - {"self"} <= documented


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize("name", raymiml.__all__)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(getattr(raymiml, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted
    assert not results.failed


def test_the_api_reference_is_what_make_docs_writes():
    assert api_reference.PAGE.read_text() == api_reference.render()
