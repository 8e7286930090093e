"""No word of a user's captions, class names or templates is readable in a default package."""

import json

import pytest

from siglip_eval.checkpoints.checkpoint import open_checkpoint
from siglip_eval.data.synthetic_scenes import write_scenes
from siglip_eval.pack.model_files import write_model_files
from siglip_train import train
from tests.support import towers
from tests.support.hub_server import read_directory_files
from tests.support.packages import build_test_package
from tests.support.runs import write_config

pytestmark = pytest.mark.slow

# A surname, an e-mail domain, a class name and a template word for each split.
PRIVATE_WORDS = {
    "train": ("zarkowski", "quillmail", "vexbrandt", "jorvath"),
    "dev": ("oyelaran", "fumbrix", "kwazniak", "plinthorp"),
    "test": ("thistlewaq", "gorblatt", "mudrovic", "yaxleyford"),
}
CARD_WARNING = "The vocabulary was trained on the training captions"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    manifest = write_scenes(directory, count=160, side=48)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    for row in rows:
        scene_index = int(row["image"][7:11])
        row["split"] = "dev" if scene_index < 80 else "test" if scene_index < 130 else "train"
        surname, domain, class_word, _ = PRIVATE_WORDS[row["split"]]
        row["caption"] += f" by {surname.title()} @{domain}"
        row["label"] += f" {class_word}"
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for split in ("dev", "test"):
        pool = {
            "data": {"annotations": manifest.name, "split": split},
            "zero_shot": {"templates": [f"{PRIVATE_WORDS[split][3]} {{c}}"]},
            "resamples": 500,
        }
        (directory / f"{split}.yaml").write_text(json.dumps(pool))
    return directory


def train_and_package(data_directory, output_directory, model, variants):
    source = {
        "annotations": data_directory / "scenes.jsonl",
        "split": "train",
        "templates": [f"{PRIVATE_WORDS['train'][3]} {{c}}"],
    }
    config = write_config(
        output_directory,
        model=model,
        data=source,
        dev=data_directory / "dev.yaml",
        recipe={"steps": 2, "batch_size": 8},
        evaluate_every=2,
        runtime={"workers": 0},
    )
    checkpoint = train(config, output_directory / "run").final
    pools = data_directory / "dev.yaml", data_directory / "test.yaml"
    return build_test_package(checkpoint, pools, output_directory / "package", variants=variants)


def find_private_words(directory):
    """Map each file that contains private words, in any letter case, to those words."""
    words = [word for split_words in PRIVATE_WORDS.values() for word in split_words]
    matches = {
        name: {word for word in words if word.encode() in content.lower()}
        for name, content in read_directory_files(directory).items()
    }
    return {name: file_words for name, file_words in matches.items() if file_words}


def test_a_default_package_contains_no_private_word(data_directory, tmp_path):
    package = train_and_package(data_directory, tmp_path, "tiny", ["int8"])
    assert {
        "README.md",
        "canary.json",
        "figures/parity.svg",
        "onnx/text_model_int8.onnx",
        "results.json",
        "thresholds/float32.json",
        "tokenizer.json",
        "training.json",
    } <= set(read_directory_files(package.folder))
    assert "zero_shot" in package.results["variants"]["float32"]["scores"]
    assert find_private_words(package.folder) == {}
    assert find_private_words(tmp_path / "run/final") == {}
    card = (package.folder / "README.md").read_text()
    assert "Vocabulary: UTF-8 bytes" in card and CARD_WARNING not in card


def test_a_trained_vocabulary_is_the_only_leak_and_the_card_states_it(data_directory, tmp_path):
    model = {"preset": "tiny", "vocabulary": "from-captions", "text_length": 32}
    package = train_and_package(data_directory, tmp_path, model, ["float32"])
    assert find_private_words(package.folder) == {"tokenizer.json": set(PRIVATE_WORDS["train"])}
    assert package.results["model"]["vocabulary_source"] == "captions"
    assert CARD_WARNING in (package.folder / "README.md").read_text()


def test_class_names_in_the_top_level_config_are_not_packaged(tmp_path):
    checkpoint = towers.export_test_model(
        towers.build_test_model(tmp_path, preset="tiny"), tmp_path / "checkpoint"
    )
    config = json.loads((checkpoint / "config.json").read_text())
    labels = {"id2label": {"0": "vexbrandt"}, "label2id": {"vexbrandt": 0}}
    (checkpoint / "config.json").write_text(json.dumps(config | labels))
    source = open_checkpoint(checkpoint)
    (package_directory := tmp_path / "package").mkdir()
    write_model_files(source, source.read_weights(), package_directory)
    assert find_private_words(checkpoint) == {"config.json": {"vexbrandt"}}
    assert find_private_words(package_directory) == {}
