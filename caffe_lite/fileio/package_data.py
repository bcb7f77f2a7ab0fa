"""The locations of the layers and model files that ship with the package."""

import os
from pathlib import Path

from caffe_lite.fileio.paths import PathLike


def get_data_directory(name: str) -> Path:
    """Return the bundled directory "layers" or "models".

    It is inside the package in an installation, and beside the package in a checkout.
    """
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / f"_{name}"
    return installed_directory if installed_directory.is_dir() else package_directory.parent / name


def get_bundled_model_path(path: Path) -> Path:
    """Map a path that starts with `models/` into the bundled models; return any other unchanged."""
    if path.parts[:1] != ("models",):
        return path
    return get_data_directory("models").joinpath(*path.parts[1:])


def find_model_file(path: PathLike) -> Path:
    """Return `path` with `~` expanded, or the bundled file of that name if only that one exists."""
    user_path = Path(os.path.expanduser(path))
    if os.path.exists(user_path):
        return user_path
    bundled_path = get_bundled_model_path(user_path)
    return bundled_path if os.path.exists(bundled_path) else user_path
