"""Prints the dependencies in a release's pyproject.toml that are not installed, one to a line."""

import sys
from importlib.metadata import distributions

from packaging.requirements import Requirement
from setuptools.config.pyprojecttoml import load_file

for line in load_file(sys.argv[1])["project"]["dependencies"]:
    if not any(distributions(name=Requirement(line).name)):
        print(line)
