"""runtime.lock alone is enough for every command that works on an ONNX package."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.releases import REPO

MAX_INSTALLED_BYTES = 600_000_000


@pytest.fixture(scope="module")
def environment_directory(tmp_path_factory):
    source, directory = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("runtime")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY_ROOT / "siglip_eval", source / "siglip_eval", ignore=ignore)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python", "install", "--quiet"]
    options = ["--no-deps", "--no-compile", "--requirement", REPOSITORY_ROOT / "runtime.lock"]
    subprocess.run([*pip, *options, source], check=True, env=get_isolated_environment())
    return directory


def get_isolated_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_command(directory, program, *arguments, expected_status=0):
    result = subprocess.run(
        [directory / "bin" / program, *arguments],
        env=get_isolated_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == expected_status, result.stderr
    return result.stdout + result.stderr


def test_the_installation_is_small_and_runs_a_package(
    environment_directory, package, hub, scenes, tiny_model, tmp_path
):
    """The serving image's test runs `serve` from the same lock file."""
    directory = environment_directory
    files = [path for path in (directory / "lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < MAX_INSTALLED_BYTES
    assert "No module" in run_command(directory, "python", "-c", "import torch", expected_status=1)

    assert "torch is not installed" in run_command(directory, "siglip-pack", "canary", package)
    run_command(directory, "siglip-pack", "publish", package, REPO, "--variant", "int8")
    assert hub.repos[REPO].tags
    assert "FAIL" not in run_command(directory, "siglip-pack", "canary", "model.lock.json")

    run_command(directory, "siglip-eval", "run", scenes, "--model", package, "--out", "run")
    assert json.loads((tmp_path / "run/result.json").read_text())["runtime"] == "onnxruntime"
    assert "Recall@1" in (tmp_path / "run/report.html").read_text()
    run_command(directory, "siglip-pack", "index", scenes, "--model", package, "--out", "index")
    assert (tmp_path / "index/siglip_index.json").is_file()

    for command in (
        ["siglip-pack", "canary", package, "--runtime", "torch"],
        ["siglip-eval", "run", scenes, "--model", tiny_model()],
    ):
        assert "which is not installed" in run_command(directory, *command, expected_status=2)
