"""Paths in the checkout, independent of the depth of the test module that uses them."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
