"""Copy jobs/ and cluster.yaml out of a clone or an installed wheel."""

import os
from pathlib import Path

from raymiml.core.errors import InputError, RunError
from raymiml.storage.location import Location, is_uri


def copy_cluster_files(output: str) -> list[str]:
    """Copy all of the files to a local folder, or none if one is there. Give their names."""
    if is_uri(output):
        raise InputError(f"{output}: these files are for use on this machine. Name a local folder.")
    source, folder = _source(), Location.of(output)
    jobs = sorted(f"jobs/{file.name}" for file in (source / "jobs").glob("[!.]*") if file.is_file())
    names = ["cluster.yaml", *jobs]
    if taken := [name for name in names if os.path.lexists((folder / name).path)]:
        raise InputError(f"{folder}: this already has {', '.join(taken)}. Name another folder.")
    (folder / "jobs").make_dir()
    for name in names:
        (folder / name).write((source / name).read_bytes())
    return names


def _source() -> Path:
    """Find the folder that holds the files.

    A wheel's data files go under the root of the installation. That is above the package, at a
    height that differs between an environment, `--user`, `--prefix` and `--target`.
    """
    above = Path(os.path.abspath(__file__)).parents[2]
    clone = [above] if (above / "pyproject.toml").is_file() else []
    for folder in (*clone, *(root / "share/raymiml" for root in (above, *above.parents))):
        if (folder / "cluster.yaml").is_file() and (folder / "jobs/Dockerfile").is_file():
            return folder
    raise RunError("This installation lacks jobs/ and cluster.yaml. Install raymiml again.")
