"""Objects and dicts give the same results and errors as files, and results display briefly."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import siglip_eval
import siglip_train
from siglip_eval import CheckFailed, InputError
from tests.support import packages
from tests.support.pools import rewrite_rows

POOL_FORMS = {
    "pair": siglip_eval.open_pool,
    "pool": lambda path: siglip_eval.open_pool(path)[1],
    "config": lambda path: siglip_eval.open_pool(path)[0],
    "dict": lambda _: {"data": {"annotations": Path("scenes/scenes.jsonl")}, "resamples": 500},
}
parametrize_pool_forms = pytest.mark.parametrize("convert", POOL_FORMS.values(), ids=POOL_FORMS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_rows(result):
    """Return the rows of `result`, after checking its repr and its HTML view."""
    assert len(repr(result)) < 400
    assert repr(result).startswith(f"{type(result).__name__}(")
    rows = result.to_table().to_pylist()
    assert rows
    assert result._repr_html_().count("<tr>") == 1 + min(len(rows), 60)
    return rows


@pytest.mark.parametrize("package", [siglip_eval, siglip_train])
def test_dir_lists_exactly_the_api(package):
    assert dir(package) == package.__all__
    assert all(callable(getattr(package, name)) for name in dir(package))
    assert not [name for name in dir(package) if name.startswith("_")]
    assert not hasattr(package, "no_such_name")


@parametrize_pool_forms
def test_every_form_of_a_pool_gives_the_results_of_its_file(convert, scenes, tiny_model, capsys):
    model, pool = tiny_model(), convert(scenes)
    capsys.readouterr()
    expected, actual = (siglip_eval.run_pool(source, model) for source in (scenes, pool))
    assert actual.result["retrieval"] == expected.result["retrieval"]
    assert actual.result["ranks_sha256"] == expected.result["ranks_sha256"]
    assert get_rows(siglip_eval.audit_pool(pool)) == get_rows(siglip_eval.audit_pool(scenes))
    for name, source in (("expected", scenes), ("actual", pool)):
        split = siglip_eval.split_pool(source, name)
        assert sum(row["images"] for row in get_rows(split)) == 30
    for name in ("test.jsonl", "test.yaml"):
        assert Path("actual", name).read_text() == Path("expected", name).read_text()
    index, _ = siglip_eval.update_index("index", pool, model=model)
    assert "items=30" in repr(index)
    with pytest.raises(CheckFailed, match="pools overlap"):
        siglip_eval.calibrate(pool, pool, model=model)
    assert capsys.readouterr() == ("", "")


def test_a_dict_has_the_errors_of_a_file(scenes):
    content = {"data": {"annotations": "a.csv", "splitt": "test"}, "resamples": 1}
    scenes.write_text(json.dumps(content))
    messages = []
    for source in (scenes, content):
        with pytest.raises(InputError, match="Did you mean 'split'") as error:
            siglip_eval.run_pool(source)
        messages.append(str(error.value).partition(" has mistakes")[2])
    assert messages[0] == messages[1]
    with pytest.raises(InputError, match=re.escape("a dict of settings, but got [1]")):
        siglip_eval.run_pool([1])


def test_a_dict_is_normalized_as_a_file_is(scenes):
    content = {"data": {"annotations": "scenes/scenes.jsonl"}, "Recall-At": 3, "seed": None}
    Path("pool.yaml").write_text(json.dumps(content))
    expected = siglip_eval.open_pool(Path("pool.yaml").absolute())[0]
    assert siglip_eval.open_pool(content | {"Recall-At": np.int64(3)})[0] == expected
    with pytest.raises(InputError, match="cannot hold a value of type Pool"):
        siglip_train.train({"data": siglip_eval.open_pool(scenes)}, "out")


def test_changed_data_is_rejected_for_pinned_dicts_and_loaded_pools(scenes):
    config, pool = siglip_eval.open_pool(scenes)
    pinned = POOL_FORMS["dict"](scenes) | {"hash": pool.hash}
    Image.new("RGB", (48, 48), "red").save(pool.images[0].ref.path)
    for source in (pinned, pool, (config, pool)):
        for call in (siglip_eval.run_pool, siglip_eval.audit_pool):
            with pytest.raises(InputError, match=r"(?s)its images differ.*opening it again"):
                call(source)


def test_a_pool_that_its_config_does_not_describe_is_rejected(scenes):
    config, pool = siglip_eval.open_pool(scenes)
    with pytest.raises(InputError, match="was modified"):
        siglip_eval.run_pool(dataclasses.replace(pool, images=pool.images[:5]))
    with pytest.raises(InputError, match="another 'data' or 'group_by'"):
        siglip_eval.run_pool((config.model_copy(update={"group_by": "caption"}), pool))


def test_runs_are_compared_as_objects(scenes, tiny_model):
    pool = POOL_FORMS["dict"](scenes)
    runs = [siglip_eval.run_pool(pool, tiny_model(family)) for family in ("siglip", "clip")]
    comparison = siglip_eval.compare_runs(*runs, pool=pool)
    assert comparison.result == siglip_eval.compare_runs(*(run.folder for run in runs)).result
    for row in get_rows(comparison):
        assert row["difference"] == pytest.approx(row["candidate"] - row["baseline"])
    for row in get_rows(runs[0]):
        summary = runs[0].summary(row["task"])
        summary = summary["domains"][row["domain"]] if row["domain"] else summary
        assert row["value"] == summary[row["metric"]]["value"]


def test_an_encoder_is_a_model_unless_an_option_contradicts_it(scenes, tiny_model):
    encoder = siglip_eval.load_encoder(tiny_model(), text_recipe="as-typed")
    assert "text_recipe='as-typed'" in repr(encoder)
    run = siglip_eval.run_pool(scenes, encoder)
    assert run.result["model"] == encoder.describe()["model"]
    assert run.result["recipe"]["text"]["name"] == "as-typed"
    assert siglip_eval.audit_pool(scenes, model=encoder).tokens["model"] == str(tiny_model())
    with pytest.raises(InputError, match="text_recipe='canonical' is requested"):
        siglip_eval.run_pool(POOL_FORMS["dict"](scenes) | {"text_recipe": "canonical"}, encoder)
    with pytest.raises(InputError, match="variant='int8' is requested"):
        siglip_eval.run_pool(scenes, encoder, variant="int8")


def test_a_suite_is_a_dict_and_its_view_escapes_names(scenes, tiny_model):
    name = "<script>\x1b[31m"
    models = [{"model": tiny_model(), "name": name}]
    suite = siglip_eval.run_suite({"models": models, "pools": ["scenes/pool.yaml", "absent.yaml"]})
    rows = get_rows(suite)
    expected = siglip_eval.run_pool(scenes, tiny_model()).summary("text_to_image")["recall@1"]
    assert (rows[0]["model"], rows[0]["value"]) == (name, expected["value"])
    assert "does not exist" in rows[-1]["error"]
    assert "&lt;script&gt;\ufffd[31m" in suite._repr_html_()
    assert "<script>" not in suite._repr_html_()


def test_retrieval_scores_have_a_table():
    scores = siglip_eval.score_retrieval([[1, 0], [0, 1]], [[1, 0], [1, 0.1]], [0, 1])
    values = {(row["task"], row["metric"]): row["value"] for row in get_rows(scores)}
    assert values["text_to_image", "recall@1"] == 0.5


def test_training_from_a_dict_equals_training_from_a_file(scenes, tiny_model, tiny_pools):
    config = {
        "model": {"checkpoint": str(tiny_model())},
        "data": "scenes/pool.yaml",
        "dev": str(tiny_pools[1]),
        "recipe": {"steps": 2, "batch_size": 8, "warmup": 1},
    }
    Path("train.yaml").write_text(json.dumps(config))
    expected = siglip_train.train("train.yaml", "expected")
    paused = siglip_train.train(config | {"data": Path(config["data"])}, "actual", stop_after=1)
    with pytest.raises(InputError, match="paused at step 1"):
        siglip_eval.load_encoder(paused)
    # The file resumes the run that the dict started, so their stored settings are equal.
    actual = siglip_train.train("train.yaml", "actual")
    weights = [Path(training, "model.safetensors").read_bytes() for training in (actual, expected)]
    assert weights[0] == weights[1]
    assert repr(actual) == "Training(folder=actual, step=2, final=actual/final)"
    assert get_rows(actual) == get_rows(expected)
    for model in (actual, siglip_eval.load_encoder(actual)):
        with pytest.raises(CheckFailed, match="train"):
            siglip_eval.calibrate(tiny_pools[0], POOL_FORMS["dict"](scenes), model=model)


def test_a_study_is_a_dict_and_has_a_table(scenes, tiny_model):
    splits = ("train", "dev", "test")
    rewrite_rows(scenes, lambda _, row: row | {"split": splits[int(row["image"][7:11]) % 3]})
    train, dev, test = ({"annotations": "scenes/scenes.jsonl", "split": name} for name in splits)
    base = {
        "model": tiny_model(),
        "data": train,
        "dev": dev,
        "test": test,
        "runtime": {"workers": 0},
        "recipe": {"steps": 2, "batch_size": 8, "warmup": 1},
    }
    parts = [{"name": "Objective", "compare": {"objective": ("softmax", "sigmoid")}}]
    study = siglip_train.run_study({"base": base, "search": {"lr": 1e-3}, "parts": parts}, "study")
    for row in get_rows(study):
        scores = study.result["arms"][row["arm"] - 1]["scores"]
        assert row["value"] == scores[row["pool"]][row["metric"]]["value"]


def test_calibration_from_objects_equals_calibration_from_files(tiny_model, tiny_pools):
    expected = siglip_eval.calibrate(*tiny_pools, model=tiny_model(), targets=packages.TARGETS)
    actual = siglip_eval.calibrate(
        *map(siglip_eval.open_pool, tiny_pools),
        model=siglip_eval.load_encoder(tiny_model()),
        targets=packages.TARGETS,
    )
    assert actual.to_dict() == expected.to_dict()
    values = {(row["section"], row["metric"]): row["value"] for row in get_rows(actual)}
    assert values["calibrated", "recall"] == expected.test["calibrated"]["recall"]["value"]


def test_a_package_is_built_from_objects_and_is_a_model(tiny_model, tiny_pools):
    pools = [siglip_eval.open_pool(path)[1] for path in tiny_pools]
    encoder = siglip_eval.load_encoder(tiny_model())
    package = packages.build_test_package(encoder, pools, "package", variants=["float32"])
    run = siglip_eval.run_pool(tiny_pools[1], package)
    assert run.result["model"]["name"] == "package"
    for row in get_rows(package):
        assert row["value"] == run.summary(row["task"])[row["metric"]]["value"]
    assert all(row["passed"] for row in get_rows(siglip_eval.check_parity(package, pools[1])))
    assert all(
        row["passed"] for row in get_rows(siglip_eval.run_canary(package, (), ["onnxruntime"]))
    )


def test_log_messages_have_no_control_codes(caplog):
    from siglip_eval.core.terminal import get_logger

    get_logger("siglip_eval.example").warning("name: %s", "\x1b[2J100%")
    assert caplog.messages == ["name: \ufffd[2J100%"]
