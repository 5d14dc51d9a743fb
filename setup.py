"""Lists the packages. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# The configs stay at the top of the checkout, where people look for them, and ship inside the package.
setup(
    packages=[*find_packages(include=["tpu_detection*"]), "tpu_detection.configs"],
    package_dir={"tpu_detection": "tpu_detection", "tpu_detection.configs": "configs"},
)
