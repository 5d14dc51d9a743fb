"""Lets tools that look for setup.py install the package. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
