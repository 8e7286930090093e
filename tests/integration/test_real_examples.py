"""The examples that need real data or many GPUs still say what their pages claim."""

import shutil
from pathlib import Path

import pytest

from siglip_eval.core.config import load_config
from siglip_train.data import negatives
from siglip_train.optim.recipes import resolve_recipe
from siglip_train.trainer.config import TrainConfig
from tests.support.paths import REPOSITORY_ROOT

EXAMPLES = REPOSITORY_ROOT / "examples"


def pairs_seen(config):
    recipes = (
        resolve_recipe(phase.recipe, from_checkpoint=bool(config.model.checkpoint), epoch_size=1680)
        for phase in config.resolve_phases()
    )
    return [recipe.steps * recipe.batch_size for recipe in recipes]


@pytest.mark.parametrize(
    ("name", "pairs"),
    [("frozen", [640]), ("lora", [640]), ("full", [640]), ("adapt", [1280, 2560])],
)
def test_the_tutorial_trains_on_train_and_chooses_on_val(name, pairs):
    config = load_config(EXAMPLES / f"ucm/{name}.yaml", TrainConfig)
    assert pairs_seen(config) == pairs
    assert config.test is None
    for phase in config.resolve_phases():
        assert [source.split for source in phase.data] == ["train"]
        assert (phase.dev.data.split, phase.dev.group_by) == ("val", "caption")
        assert phase.data[0].hard_negatives in (
            None,
            EXAMPLES / "ucm/mined" / negatives.NEGATIVES_FILE,
        )


def test_the_target_config_is_a_billion_pairs_for_the_300m_preset(tmp_path):
    (tmp_path / "pools").mkdir()
    for name in ("dev", "test"):
        (tmp_path / f"pools/{name}.yaml").write_text(f"data: {{annotations: {name}.csv}}")
    config = load_config(Path(shutil.copy(EXAMPLES / "target-300m.yaml", tmp_path)), TrainConfig)
    assert config.model.preset == "300M"
    assert pairs_seen(config) == [pytest.approx(1e9, abs=32_768)]
