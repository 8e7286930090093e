import json
import math
import subprocess
import sys

import numpy as np
import pytest

from siglip_eval.core.config import Config, load_config
from siglip_eval.core.errors import InputError
from siglip_train.optim.config import RecipeConfig
from siglip_train.optim.presets import PRESETS
from siglip_train.optim.recipes import resolve_recipe


class Document(Config):
    recipe: RecipeConfig = RecipeConfig()


@pytest.fixture
def recipe(tmp_path):
    def load_recipe(text="{}", from_checkpoint=False, epoch_size=10_000):
        path = tmp_path / "run.yaml"
        path.write_text(f"recipe: {text}\n")
        config = load_config(path, Document).recipe
        assert RecipeConfig.model_validate(config.model_dump(mode="json")) == config
        return resolve_recipe(config, from_checkpoint=from_checkpoint, epoch_size=epoch_size)

    return load_recipe


@pytest.mark.parametrize(
    ("name", "optimizer", "lr", "decay_per_step", "examples", "warmup_examples"),
    [
        ("SigLiT", "lion", 1e-4, 1e-7, 65_000 * 32_768, 6_500 * 32_768),
        ("siglip", "adafactor", 1e-3, 1e-4, 40e9, 200e6),
        ("mSigLIP", "adafactor", 1e-3, 1e-4, 30e9, 200e6),
        ("high_resolution", "adafactor", 1e-5, 0, 5e9, 200e6),
    ],
)
def test_presets_are_the_papers(
    recipe, name, optimizer, lr, decay_per_step, examples, warmup_examples
):
    resolved = recipe(name)
    assert (resolved.optimizer, resolved.batch_size) == (optimizer, 32_768)
    assert (resolved.lr, resolved.lr * resolved.weight_decay) == pytest.approx((lr, decay_per_step))
    assert abs(resolved.steps * 32_768 - examples) < 32_768
    assert abs(resolved.warmup * 32_768 - warmup_examples) < 32_768
    assert resolved.beta2 == (0.99 if optimizer == "lion" else 0.95)


def test_a_new_model_starts_at_scale_10_and_bias_minus_10(recipe):
    resolved = recipe()
    assert (resolved.preset, resolved.optimizer, resolved.beta2) == ("small", "adamw", 0.95)
    assert (math.exp(resolved.log_scale), resolved.bias) == pytest.approx((10, -10))


@pytest.mark.parametrize("text", ["{}", *PRESETS])
def test_a_checkpoint_keeps_its_scale_and_bias(recipe, text):
    resolved = recipe(text, from_checkpoint=True)
    assert resolved.preset == ("finetune" if text == "{}" else text)
    assert (resolved.log_scale, resolved.bias) == (None, None)
    assert (resolved.start_log_scale, resolved.start_bias) == (math.log(10), -10)
    assert json.loads(json.dumps(resolved.to_dict(), allow_nan=False)) == resolved.to_dict()


def test_explicit_scale_and_bias_override_the_checkpoint_even_if_zero(recipe):
    resolved = recipe("{scale: 1, bias: 0}", from_checkpoint=True)
    assert (resolved.log_scale, resolved.bias) == (0, 0)


@pytest.mark.parametrize("spelling", ["prior", "-ln(n-1)", "'-ln(n - 1)'"])
def test_the_prior_bias_predicts_one_match_in_the_batch(recipe, spelling):
    bias = recipe(f"{{bias: {spelling}, batch_size: 16}}").bias
    assert 1 / (1 + math.exp(-bias)) == pytest.approx(1 / 16)


def test_the_schedule_is_linear_warmup_then_cosine_decay(recipe):
    resolved = recipe("{steps: 100, warmup: 20}")
    expected = [*np.arange(1, 21) / 20, *(1 + np.cos(np.pi * np.arange(80) / 80)) / 2, 0, 0]
    assert [resolved.get_lr_factor(step) for step in range(102)] == pytest.approx(expected)


@pytest.mark.parametrize("text", ["{steps: 1}", "{steps: 3, warmup: 0}", "{steps: 3, warmup: 3}"])
def test_no_step_has_a_zero_learning_rate(recipe, text):
    resolved = recipe(text)
    factors = [resolved.get_lr_factor(step) for step in range(resolved.steps)]
    assert min(factors) > 0
    assert max(factors) == 1


@pytest.mark.parametrize(
    ("text", "steps", "warmup"),
    [
        ("{preset: siglit, steps: 200}", 200, 20),
        ("{preset: siglit, steps: 107000}", 107_000, 6_500),
        ("{preset: siglip, epochs: 2, batch_size: 100}", 200, 20),
        ("{epochs: 1.1, batch_size: 100, warmup: 0.5}", 110, 55),
        ("{epochs: 0.00001}", 1, 0),
    ],
)
def test_lengths(recipe, text, steps, warmup):
    resolved = recipe(text)
    assert (resolved.steps, resolved.warmup) == (steps, warmup)


def test_a_small_dataset_gets_a_smaller_batch_and_the_minimum_steps(recipe):
    resolved = recipe(epoch_size=24)
    assert (resolved.batch_size, resolved.steps) == (16, 200)
    assert recipe("{batch_size: 64}", epoch_size=24).batch_size == 64


def test_lion_uses_a_tenth_of_the_lr_and_equal_effective_decay(recipe):
    adamw, lion = recipe(), recipe("{optimizer: Lion}")
    assert lion.lr == pytest.approx(adamw.lr / 10)
    assert lion.lr * lion.weight_decay == pytest.approx(adamw.lr * adamw.weight_decay)
    assert recipe("{optimizer: lion, lr: 0.5}").lr == 0.5


def test_clipping_can_be_changed_and_switched_off(recipe):
    texts = ("{}", "{clip: 5}", "{clip: 0}", "{clip: off}")
    assert [recipe(text).clip for text in texts] == [1, 5, None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fine-tune", "Did you mean 'finetune'"),
        ("{optimizer: sgd}", "'adamw', 'lion' or 'adafactor'"),
        ("{lr: -1}", "recipe.lr: .*greater than 0"),
        ("{lr: nan}", "recipe.lr"),
        ("{bias: big}", "recipe.bias: give a number, or 'prior'"),
        ("{bias: inf}", "recipe.bias: give a number"),
        ("{batch_size: 1}", "recipe.batch_size"),
        ("{steps: 5, epochs: 2}", "Keep one"),
        ("{weight_decay: 0, big_vision_weight_decay: 1e-4}", "Keep one"),
        ("{warmup: 2.5}", "whole number of steps"),
        ("{steps: 10, warmup: 100}", "the whole schedule has 10"),
    ],
)
def test_mistakes_are_explained(recipe, text, message):
    with pytest.raises(InputError, match=message):
        recipe(text)


def test_epochs_need_a_size(recipe):
    with pytest.raises(InputError, match=r"Set recipe\.steps"):
        recipe(epoch_size=0)
    assert recipe("{steps: 7}", epoch_size=0).steps == 7


@pytest.mark.multiprocess
def test_recipes_and_records_need_no_torch_and_no_tracker():
    code = (
        "import sys, siglip_train.optim.recipes, siglip_train.records.metrics_logger;"
        "print({'torch', 'mlflow', 'wandb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
