"""One model's whole path through the commands, from training to a query."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from siglip_eval import load_encoder, load_thresholds
from siglip_eval.data.synthetic_scenes import write_scenes
from siglip_train.cli import app as train_cli
from tests.conftest import create_command_runner
from tests.support.hub_server import loopback_hub

# Pools this small can show no more than this. Their sizes vary with the PNG encoder's bytes.
TARGETS, LIMITS = "--target-fpr 0.2 --target-abstention 0.5", "--margin 20 --flips 0.2"
TEST, FITTING = "pools/test.yaml", "pools/calibration.yaml"
COMMANDS = f"""
eval split scenes.jsonl --out pools --dev 0 --calibration 0.35 --test 0.2
train run config.yaml --out run
eval run {TEST} --model run/final --out scores
eval calibrate {FITTING} --test {TEST} --model run/final --out fitted {TARGETS}
pack build run/final --pool {TEST} --calibration {FITTING} --out package {TARGETS} {LIMITS}
pack publish package lab/scenes --tag v1 --variant int8
pack canary scenes.lock.json
pack index {TEST} --model scenes.lock.json --out index
"""
CONFIG = "model: tiny\ndata: {pool: pools/train.yaml}\nrecipe: {steps: 100, batch_size: 32}\n"
QUERY = "Two red circles on a white background."


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with loopback_hub(tmp_path / "home", monkeypatch) as server:
        yield server


def test_from_training_to_a_query(
    hub, tmp_path, monkeypatch, capsys, siglip_eval_command, siglip_pack_command
):
    write_scenes(tmp_path, count=216, side=48)
    Path("config.yaml").write_text(CONFIG)
    commands = {
        "train": create_command_runner("siglip-train", train_cli, monkeypatch, capsys),
        "eval": siglip_eval_command,
        "pack": siglip_pack_command,
    }
    for line in COMMANDS.strip().splitlines():
        program, *arguments = line.split()
        result = commands[program](*arguments)
        assert result.status == 0, f"{line}\n{result.err}"
    # From here on, only the Hub has the package.
    Path("package").rename("moved")

    serve = ["-m", "siglip_eval.pack", "serve", "scenes.lock.json", "--index=index", "--port=0"]
    with subprocess.Popen([sys.executable, *serve], stdout=subprocess.PIPE, text=True) as service:
        try:
            url = next(found[0] for line in service.stdout if (found := re.search("http.*", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=None) as client:
                identity = client.get("/identity").json()
                best = client.post("/search", json={"text": QUERY}).json()["results"][0]
        finally:
            service.terminate()

    rows = Path("pools/test.jsonl").read_text().splitlines()
    gallery = sorted({json.loads(row)["image"] for row in rows})
    scored = json.loads(Path("scores/result.json").read_text())
    assert identity["model"]["commit"] == hub.repos["lab/scenes"].tags["v1"]
    assert identity["model"]["weights_hash"] == scored["model"]["weights_hash"]
    assert scored["retrieval"]["text_to_image"]["recall@5"]["low"] > 5 / len(gallery)
    # The served int8 answer is the one that the trained checkpoint gives in torch.
    trained = load_encoder("run/final")
    cosines = trained.encode_images(gallery) @ trained.encode_texts(QUERY)[0]
    assert cosines[gallery.index(best["id"])] == pytest.approx(cosines.max(), abs=0.02)
    assert best["cosine"] == pytest.approx(cosines.max(), abs=0.02)
    fitted = load_thresholds("fitted/thresholds.json", trained)
    assert best["probability"] == pytest.approx(fitted.probability(best["cosine"]), rel=0.1)
