"""Lists the packages, which `pyproject.toml` cannot find by itself: the four source folders install as one."""

from setuptools import find_packages, setup

FOLDERS = {"tfdebug": "api", "tfdebug.analyzers": "analyzers", "tfdebug.cli": "cli", "tfdebug.loaders": "loaders"}

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{top}.{name}" for top, folder in FOLDERS.items() for name in find_packages(folder))],
)
