import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from siglip_eval.core.storage import read_json
from siglip_train.cli import app
from siglip_train.loss_check import run, two_ranks
from tests.support.paths import REPOSITORY_ROOT

MISTAKES = REPOSITORY_ROOT / "examples" / "loss_mistakes.py"
LOSS_TEMPLATE = """
import sys, time, torch
def loss(image, text, log_scale, bias):
    scale = log_scale.exp()
    signs = 2 * torch.eye(len(image)) - 1
    divisor = len(image)
    {change}
    return torch.nn.functional.softplus(-signs * (scale * image @ text.T + bias)).sum() / divisor
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Run the command in an empty directory, and return its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["siglip-train", "check", *arguments])
        with pytest.raises(SystemExit) as stop:
            app.main()
        return stop.value.code, "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def disable_plots(monkeypatch):
    monkeypatch.setattr(run, "_FIGURES", {})


def read_result():
    return read_json(Path("runs/check/check.json"), run.KIND)


def read_findings():
    return [
        (stage["name"], finding["name"])
        for stage in read_result()["stages"]
        for finding in stage["findings"]
    ]


def write_mutated_loss(change):
    Path("mine.py").write_text(LOSS_TEMPLATE.format(change=change))
    return "mine.py:loss"


@pytest.mark.multiprocess
def test_builtin_loss_passes_and_stores_plots_with_their_values(check):
    status, printed = check()
    assert (status, printed.count("passed")) == (0, 5)
    result = read_result()
    assert result["passed"] and result["config"]["dtype"] == "float32"
    assert result["stages"][0]["cases"][2]["positive_mask"][0] == [True] + [False] * 4
    curve = result["figures"]["loss-vs-logit.png"]
    assert curve["kind"] == "analytic"
    assert curve["finite_difference"] == pytest.approx(curve["analytic_slope"], abs=2e-4)
    errors = result["figures"]["tile-error.png"]["errors"]["29 pairs"]["image"]
    assert 0 < max(errors) < result["config"]["tolerance"]
    for name in result["figures"]:
        with Image.open(f"runs/check/{name}") as figure:
            assert figure.width > 500


@pytest.mark.multiprocess
def test_an_independent_correct_loss_passes(check, disable_plots):
    status, printed = check(f"{MISTAKES}:correct", "--dtype", "float64")
    assert (status, printed.count("passed")) == (0, 5), printed


@pytest.mark.parametrize(
    ("function", "stage", "name"),
    [
        ("second_caption_as_negative", "labels", "second caption as negative"),
        ("padding_counted", "labels", "padding counted"),
        ("mean_over_pairs", "value", "mean over n²"),
        ("bias_sign_flipped", "value", "bias sign flipped"),
        ("naive_log", "value", "naive log(1+exp)"),
        ("chunk_local_divisor", "chunking", "chunk-local divisor"),
        pytest.param(
            "stop_gradient_gather",
            "two ranks",
            "stop-gradient gather",
            marks=pytest.mark.multiprocess,
        ),
        pytest.param(
            "local_only_negatives",
            "two ranks",
            "local-only negatives",
            marks=pytest.mark.multiprocess,
        ),
        pytest.param(
            "rank_local_divisor", "two ranks", "rank-local divisor", marks=pytest.mark.multiprocess
        ),
    ],
)
def test_each_known_mistake_is_the_only_finding(check, disable_plots, function, stage, name):
    status, printed = check(f"{MISTAKES}:{function}")
    assert status == 1 and name in printed
    assert read_findings() == [(stage, name)]


@pytest.mark.parametrize(
    ("change", "stage", "name"),
    [
        ("signs = -signs", "labels", "labels flipped"),
        ("signs = signs.roll(1, 0)", "labels", "wrong labels"),
        ("return 1.0", "labels", "does not run"),
        ("divisor = 1", "value", "no divisor"),
        ("divisor = 2 * len(image)", "value", "wrong value"),
        ("bias = 0", "value", "bias left out"),
        ("scale = log_scale", "value", "scale not exponentiated"),
        ("scale = scale.clamp(max=100)", "value", "large logits cut off"),
        ("bias = bias.detach()", "gradients", "missing gradient"),
        ("text = (text + text.detach()) / 2", "gradients", "wrong gradient"),
    ],
)
def test_other_mistakes(check, disable_plots, change, stage, name):
    assert check(write_mutated_loss(change))[0] == 1
    assert read_findings() == [(stage, name)]


def test_padding_in_the_divisor_alone(check, disable_plots):
    Path("mine.py").write_text(
        "from siglip_train import sigmoid_loss\n"
        "def loss(*inputs, **options):\n"
        "    valid = options.get('image_valid', inputs[3].new_ones(1))\n"
        "    return sigmoid_loss(*inputs, **options) * valid.float().mean()"
    )
    assert check("mine.py:loss")[0] == 1
    assert read_findings() == [("value", "padding counted")]


def test_skipped_cases_are_reported_for_a_four_argument_loss(check):
    write_mutated_loss("pass")
    status, printed = check("mine:loss", "--one-process")
    assert status == 0
    assert "skipped: 'padding' needs image_valid, text_valid" in printed
    assert [stage["status"] for stage in read_result()["stages"]] == ["passed"] * 3 + [
        "not run"
    ] * 2


@pytest.mark.multiprocess
def test_a_rank_that_crashes_is_reported(check, disable_plots):
    status, printed = check(
        write_mutated_loss("assert not torch.distributed.is_initialized(), 'planted'")
    )
    assert status == 1 and "planted" in printed
    assert read_findings() == [("two ranks", "does not run")]


@pytest.mark.multiprocess
def test_ranks_that_hang_are_stopped(check, disable_plots, monkeypatch):
    monkeypatch.setattr(two_ranks, "TIMEOUT_SECONDS", 0.5)
    assert (
        check(write_mutated_loss("torch.distributed.is_initialized() and time.sleep(600)"))[0] == 1
    )
    assert read_findings() == [("two ranks", "ranks hang")]


def test_the_starter_fails_until_it_is_filled_in_and_is_never_overwritten(check):
    assert check("--starter", "mine.py")[0] == 0
    status, printed = check("mine.py:sigmoid_loss")
    assert status == 1 and "NotImplementedError" in printed
    assert check("--starter", "mine.py") == (2, "error: mine.py exists. Name a new file.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["siglip_train"], "MODULE:FUNCTION"),
        (["nowhere:loss"], "cannot be imported"),
        (["nowhere.py:loss"], "cannot be imported"),
        (["siglip_train:sigmoid_los"], "Did you mean 'sigmoid_loss'"),
        (["--dtype", "half"], "float32, float64"),
    ],
)
def test_bad_usage(check, arguments, message):
    status, printed = check(*arguments)
    assert status == 2 and message in printed


@pytest.mark.multiprocess
def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "siglip_train", "check", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "MODULE:FUNCTION" in process.stdout
    assert "typer" in process.stderr and "torch" not in process.stderr
