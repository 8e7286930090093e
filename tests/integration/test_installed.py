"""The package as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.verify)])
def test_an_installed_copy_runs_the_main_job(route, tiny_model, tmp_path):
    pip, site, source = (
        [sys.executable, "-m", "pip", "-q"],
        tmp_path / "site",
        f"git+{REPOSITORY_ROOT.as_uri()}",
    )
    if route == "wheel":
        # The build writes into its source tree, and parallel tests read the checkout.
        ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
        checkout = tmp_path / "checkout"
        for name in ("siglip_eval", "siglip_train"):
            shutil.copytree(REPOSITORY_ROOT / name, checkout / name, ignore=ignored)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(REPOSITORY_ROOT / name, checkout)
        subprocess.run([sys.executable, "-m", "build", "-q", "-o", tmp_path, checkout], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, source], check=True)
    shipped = {path.relative_to(site) for path in site.glob("siglip_*/**/*.*")}
    data = [
        path
        for kind in ("html", "json", "js", "css", "jinja")
        for path in REPOSITORY_ROOT.glob(f"siglip_*/**/*.{kind}")
    ]
    assert shipped >= {path.relative_to(REPOSITORY_ROOT) for path in data}

    command = [site / "bin/siglip-eval", "demo", "--model", tiny_model()]
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"}
    finished = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "Recall@1" in finished.stdout, finished.stderr[-2000:]
    assert str(site / "siglip_eval/tasks/run.py") in finished.stderr
    assert (tmp_path / "runs/demo/report.html").exists()
