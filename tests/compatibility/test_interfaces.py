"""Every command, config key and signature of 0.2.1 is still offered. Additions are allowed."""

import importlib.util

import pytest

from tests.compatibility import interfaces
from tests.compatibility.interfaces import find_incompatibilities


def test_commands_and_options_are_compatible(contract):
    assert find_incompatibilities(contract["commands"], interfaces.describe_commands()) == []


def test_config_schemas_are_compatible(contract, tmp_path):
    assert find_incompatibilities(contract["configs"], interfaces.describe_configs(tmp_path)) == []


def test_public_signatures_and_module_paths_are_compatible(contract):
    assert find_incompatibilities(contract["signatures"], interfaces.describe_signatures()) == []


def test_the_serving_image_health_check_module_exists():
    assert importlib.util.find_spec("siglip_eval.serve.probe")


@pytest.mark.parametrize(
    ("change", "is_compatible"),
    [
        ({"accepts": ["a", "b", "c"], "required": [], "new": 1}, True),
        ({"accepts": ["any"]}, True),
        ({"accepts": ["a"]}, False),
        ({"required": ["x", "y"]}, False),
        ({"default": 2}, False),
        ({"position": 1}, False),
    ],
)
def test_only_additions_are_compatible(change, is_compatible):
    entry = {"accepts": ["a", "b"], "required": ["x"], "default": 1, "position": 0}
    problems = find_incompatibilities({"name": entry}, {"name": entry | change, "added": {}})
    assert (not problems) == is_compatible
    assert find_incompatibilities({"name": entry}, {}) == ["name was removed"]
