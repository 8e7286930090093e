"""A stored text recipe cannot be overridden, and the inputs of one command must agree."""

import json
import shutil

import pytest

from siglip_eval import InputError, load_encoder, run_suite
from siglip_eval.core.storage import write_json
from tests.support.labelled_pools import write_labelled_pool


@pytest.fixture
def conflicting_pools(tiny_pools, tiny_package, tmp_path):
    """The pools of `tiny_package`, which is canonical, with another recipe."""
    paths = [tmp_path / pool.name for pool in tiny_pools]
    for path, pool in zip(paths, tiny_pools, strict=True):
        data = {"annotations": str(pool.with_name("scenes.jsonl")), "split": pool.stem}
        content = {"data": data, "model": str(tiny_package), "text_recipe": "as-typed"}
        path.write_text(json.dumps(content))
    return paths


@pytest.mark.parametrize("name", ["run", "audit", "calibrate", "build", "parity", "index"])
def test_commands_reject_a_pool_that_conflicts_with_the_model(
    siglip_eval_command, siglip_pack_command, conflicting_pools, tiny_package, tmp_path, name
):
    calibration, test = conflicting_pools
    targets = ["--target-fpr", 0.1, "--target-abstention", 0.5]
    command, *arguments = {
        "run": [siglip_eval_command, test],
        "audit": [siglip_eval_command, test],
        "calibrate": [siglip_eval_command, calibration, "--test", test, *targets],
        "build": [siglip_pack_command, tiny_package, "--pool", test],
        "parity": [siglip_pack_command, tiny_package, "--pool", test],
        "index": [siglip_pack_command, test],
    }[name]
    result = command(name, *arguments, "--out", tmp_path / "out")
    assert result.status == 2
    assert "text_recipe='as-typed' conflicts" in result.err and "'canonical'" in result.err
    assert not (tmp_path / "out").exists()


def test_a_stored_recipe_may_be_repeated_but_not_contradicted(tiny_package, tmp_path):
    directory = shutil.copytree(tiny_package, tmp_path / "model")
    for name in ("siglip_manifest.json", "text_recipe.json"):
        (directory / name).unlink()
        assert load_encoder(directory, text_recipe="canonical").checkpoint.text.is_stored
        with pytest.raises(InputError, match=r"'lowercase' conflicts.*'canonical'"):
            load_encoder(directory, text_recipe="lowercase")
    write_json(directory / "text_recipe.json", "text-recipe", {"recipe": "lowercase"})
    with pytest.raises(InputError, match=r"'lowercase' in text_recipe.json.*'canonical'"):
        load_encoder(directory)


def test_audit_rejects_pools_that_disagree(siglip_eval_command, tmp_path):
    first, second = (
        write_labelled_pool(tmp_path / recipe, ["car", "star"], text_recipe=recipe)
        for recipe in ("lowercase", "as-typed")
    )
    result = siglip_eval_command("audit", first, "--against", second, "--out", tmp_path / "out")
    assert result.status == 2
    assert f"'lowercase' in {first}" in result.err and f"'as-typed' in {second}" in result.err


@pytest.mark.parametrize(
    ("entry_recipe", "pool_recipes", "status"),
    [
        ("lowercase", ["as-typed", None], "failed"),
        (None, ["as-typed", "lowercase"], "failed"),
        ("lowercase", ["lowercase", None], "done"),
    ],
)
def test_a_suite_entry_and_its_pools_must_agree(
    tiny_model, tmp_path, entry_recipe, pool_recipes, status
):
    pools = [
        str(write_labelled_pool(tmp_path / f"pool-{index}", ["car", "star"], text_recipe=recipe))
        for index, recipe in enumerate(pool_recipes)
    ]
    suite = {"models": [{"model": str(tiny_model()), "text_recipe": entry_recipe}], "pools": pools}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    runs = run_suite(tmp_path / "suite.yaml", out=tmp_path / "out").result["runs"]
    assert [run["status"] for run in runs] == [status] * 2
    if status == "failed":
        assert "'as-typed'" in runs[0]["error"] and "'lowercase'" in runs[0]["error"]
