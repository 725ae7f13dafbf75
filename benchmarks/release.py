"""The code of the first release, for benchmarks that run it beside this code."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE = "7947f84"


def unpack_release(folder: Path) -> None:
    """Write the release's package into `folder`, which can then be put on `PYTHONPATH`."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "raymiml"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)
