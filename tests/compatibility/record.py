"""Record the contract and the stored files of version 0.2.1 (commit d4a8e1d).

    git worktree add ../released d4a8e1d
    python -m tests.compatibility.record ../released

Never record them with newer code. For a later release, add another archive and contract.
"""

import colorsys
import io
import json
import os
import random
import signal
import sys
import tarfile
import tempfile
from itertools import count
from pathlib import Path
from unittest import mock

import transformers
import yaml
from PIL import Image

from tests.support import tiny

COLOURS = {"red": 0, "yellow": 1 / 6, "green": 1 / 3, "blue": 2 / 3}
IMAGE_COUNTS = {"train": 24, "dev": 60, "test": 30}
RECIPE = {"steps": 2, "batch_size": 8, "lr": 0.01, "warmup": 1}
SHARED = {
    "data": "train.yaml",
    "dev": "dev.yaml",
    "recipe": RECIPE,
    "evaluate_every": 2,
    "precision": "float32",
    "runtime": {"workers": 0},
}
# 0.2.1 trains this tower's vocabulary by default. It is frozen to keep the archive small.
NEW_TEXT_TOWER = {"preset": "tiny", "image": {"backbone": "model"}, "text": "frozen"}
PARTS = [{"name": "Objective", "compare": {"objective": ["softmax", "sigmoid"]}}]
CONFIGS = {
    "suite.yaml": {"models": ["model"], "pools": ["test.yaml"]},
    "finetune.yaml": SHARED
    | {
        "model": "model",
        "test": "test.yaml",
        "phases": [{"name": "first", "image": "frozen"}, {"name": "second", "text": "lora"}],
    },
    "hold-out.yaml": {key: SHARED[key] for key in SHARED.keys() - {"dev"}}
    | {"model": "model", "data": {"annotations": "data/unsplit.jsonl"}},
    "scratch.yaml": SHARED | {"model": NEW_TEXT_TOWER},
    "study.yaml": {
        "base": SHARED | {"model": "model", "test": "test.yaml"},
        "search": {"lr": [0.001, 0.01]},
        "parts": PARTS,
    },
    "scratch-study.yaml": {
        "base": SHARED | {"model": NEW_TEXT_TOWER, "test": "test.yaml"},
        "search": {"lr": 0.01},
        "parts": PARTS,
        "keep_models": False,
    },
}
PAUSE_STEPS = {"finetune": 3, "hold-out": 1, "scratch": 1}
ARCHIVED_OUTPUTS = (
    "calibration/thresholds.json",
    "index",
    "model.lock.json",
    "package",
    "scores/ranks.parquet",
    "scores/result.json",
    "split",
)
PROBE_TEXTS = ["red circle", "a blue square on white", "three green stars"]


def write_images(directory):
    rng, rows = random.Random(0), []
    (directory / "images").mkdir(parents=True)
    for split, image_count in IMAGE_COUNTS.items():
        for index in range(image_count):
            label, hue = list(COLOURS.items())[index % len(COLOURS)]
            cells = [colorsys.hsv_to_rgb(hue, rng.random(), rng.random()) for _ in range(64)]
            pixels = bytes(int(255 * value) for cell in cells for value in cell)
            image = Image.frombytes("RGB", (8, 8), pixels)
            name = f"images/{split}-{index}.png"
            image.resize((32, 32), Image.Resampling.NEAREST).save(directory / name)
            caption = " ".join([label, *rng.sample(tiny.WORDS.split(), 3)])
            rows.append({"image": name, "caption": caption, "label": label, "split": split})
    unsplit = [{key: row[key] for key in ("image", "caption")} for row in rows]
    for name, content in (("rows.jsonl", rows), ("unsplit.jsonl", unsplit)):
        (directory / name).write_text("".join(json.dumps(row) + "\n" for row in content))


def write_inputs(directory, width):
    write_images(directory / "data")
    (directory / "model").mkdir()
    size = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config = transformers.SiglipConfig(
        text_config=tiny.TEXT | size | {"vocab_size": 140, "max_position_embeddings": 48},
        vision_config=tiny.VISION | size,
    )
    model_directory = tiny.siglip(directory / "model")
    tokenizer = transformers.SiglipTokenizer.from_pretrained(model_directory, model_max_length=48)
    tiny.save(model_directory, transformers.SiglipModel(config), tokenizer)
    pools = {
        f"{split}.yaml": {
            "model": "model",
            "resamples": 200,
            "data": {"annotations": "data/rows.jsonl", "split": split},
        }
        for split in IMAGE_COUNTS
    }
    for name, content in (pools | CONFIGS).items():
        (directory / name).write_text(yaml.safe_dump(json.loads(json.dumps(content))))


def record_paused_runs():
    """Pause each run and the study, and return what their uninterrupted twins produce."""
    from siglip_train.run.step import Stepper  # Its name in 0.2.1.

    import siglip_eval
    import siglip_train

    expected = {"texts": PROBE_TEXTS}
    for name, step in PAUSE_STEPS.items():
        siglip_train.train(f"{name}.yaml", f"paused/{name}", stop_after=step)
        encoder = siglip_eval.load_encoder(
            siglip_train.train(f"{name}.yaml", f"whole/{name}").final
        )
        cosines = (
            encoder.encode_images("data/images/test-0.png") @ encoder.encode_texts(PROBE_TEXTS).T
        )
        expected[name] = cosines[0].tolist()
    original_step, step_counter = Stepper.step, count(1)

    def terminate_in_third_trial(*arguments):
        if next(step_counter) == 2 * RECIPE["steps"] + 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(*arguments)

    with mock.patch.object(Stepper, "step", terminate_in_third_trial):
        assert siglip_train.run_study("scratch-study.yaml", "paused/study").terminated
    siglip_train.run_study("scratch-study.yaml", "whole/study")
    expected["study"] = {
        path.parent.name: json.loads(path.read_text())["dev"]
        for path in sorted(Path("whole/study").glob("trials/*/trial.json"))
    }
    return expected


def record_service():
    import siglip_eval

    encoder = siglip_eval.load_encoder("out/package", "float32")
    cosines = encoder.encode_images("data/images/test-0.png") @ encoder.encode_texts(PROBE_TEXTS).T
    fingerprints = {
        variant: siglip_eval.load_thresholds(
            f"out/package/thresholds/{variant}.json",
            siglip_eval.load_encoder("out/package", variant),
        ).fingerprint
        for variant in ("float32", "int8")
    }
    return {"package": cosines[0].tolist(), "fingerprints": fingerprints}


def write_archive(archive_path, directory, names):
    """Store files without owners, times, or pages that only people read."""
    paths = {path for name in names for path in (directory / name, *(directory / name).rglob("*"))}
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(paths):
            if path.is_file() and path.suffix != ".html":
                content = path.read_bytes()
                member = tarfile.TarInfo(path.relative_to(directory).as_posix())
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_contract(path, contract):
    """Write one line for each entry, so that the file can be searched and compared."""
    sections = [
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for section, entries in contract.items()
    ]
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main():
    release_directory = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(release_directory))
    os.environ["PYTHONPATH"] = str(release_directory)
    import siglip_eval
    import siglip_train
    from tests.compatibility import interfaces, workflow
    from tests.support import hub_server

    # 0.2.1 lists a repository's files from `siblings`, so the loopback Hub must not truncate them.
    hub_server.MAX_SIBLINGS = 1000
    for package in (siglip_eval, siglip_train):
        assert Path(package.__file__).is_relative_to(release_directory)
    with tempfile.TemporaryDirectory(prefix="siglip-") as name:
        write_inputs(directory := Path(name), workflow.EMBEDDING_WIDTH)
        input_names = [path.name for path in directory.iterdir()]
        with workflow.enter_workspace(directory):
            contract = {
                "commands": interfaces.describe_commands(),
                "configs": interfaces.describe_configs(directory),
                "signatures": interfaces.describe_signatures(),
            }
            siglip_eval.run_pool("test.yaml")
            contract["cache_keys"] = workflow.read_embedding_cache_keys(directory / "cache")
            workflow.run_workflow()
            contract["stored_keys"] = workflow.describe_stored_keys(directory)
            contract["identities"] = {
                name: workflow.read_identities(directory, name) for name in workflow.IDENTITY_KEYS
            }
            contract["results"] = record_paused_runs() | record_service()
        outputs = [f"out/{name}" for name in ARCHIVED_OUTPUTS]
        names = [*input_names, *outputs, "paused", "test.lock.json"]
        write_archive(workflow.ARCHIVE_PATH, directory, names)
    write_contract(workflow.CONTRACT_PATH, contract)


if __name__ == "__main__":
    main()
