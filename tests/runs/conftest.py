import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import ROOT


@pytest.fixture
def quick_job(bag_file):
    """Gives a job of each task that takes about a second."""

    def make(task):
        sections = {
            "tune": {"search": {"space": {"k": [2, 3]}}},
            "compare": {"compare": {"rivals": ["frequency"], "n_repeats": 2}},
            "audit": {"split": {"n_folds": 2}},
        }
        model = {"recipe": "paper", "n_components": 2}
        job = {"task": task, "ray": "off", "data": {"train": str(bag_file)}, "model": model}
        return job | sections.get(task, {})

    return make


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def stored(tmp_path):
    """A copy of the first release's models and runs."""
    return shutil.copytree(ROOT / "tests/release/format-1", tmp_path / "copy")
