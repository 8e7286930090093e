"""Seconds from the start of a process to its first embedding: a package beside transformers.

    python benchmarks/cold_start.py PACKAGE [--variant int8] [--runs 5]

Both sides read the same directory, with no network. They take turns, after one run each that fills
the system's file cache. The toolkit's own cache is empty each time, so it hashes what it loads.
Exit status 1 means that the package was less than 4 times as fast.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from siglip_eval.canary.inputs import TEXTS, draw_images

TARGET = 4
OURS = """
import siglip_eval
encoder = siglip_eval.load_encoder(package, variant)
vector = (encoder.encode_images if kind == "image" else encoder.encode_texts)([item])[0]
"""
STOCK = """
import torch, transformers
model = transformers.AutoModel.from_pretrained(package)
with torch.inference_mode():
    if kind == "image":
        from PIL import Image
        processor = transformers.SiglipImageProcessorPil.from_pretrained(package)
        output = model.get_image_features(**processor(Image.open(item), return_tensors="pt"))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(package)
        length = model.config.text_config.max_position_embeddings
        ids = tokenizer(item, padding="max_length", max_length=length, return_tensors="pt")
        output = model.get_text_features(ids.input_ids)
vector = output.pooler_output[0]
"""


def time_first_embedding(program: str, *arguments: str) -> tuple[float, np.ndarray]:
    script = (
        f"import sys\npackage, variant, kind, item = sys.argv[1:]\n{program}\n"
        "print(vector.tolist(), flush=True)\nimport os\nos._exit(0)"
    )
    with tempfile.TemporaryDirectory() as cache:
        quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment = os.environ | quiet | {"SIGLIP_CACHE": cache}
        command = [sys.executable, "-c", script, *arguments]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            line = process.stdout.readline()
            seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(process.returncode)
    vector = np.array(json.loads(line))
    return seconds, vector / np.linalg.norm(vector)


def compare_cold_starts(runs: int, *arguments: str) -> float:
    rounds = [
        [time_first_embedding(program, *arguments) for program in (OURS, STOCK)]
        for _ in range(runs + 1)
    ]
    ours, stock = ([measurements[side][0] for measurements in rounds[1:]] for side in (0, 1))
    ratio = statistics.median(stock) / statistics.median(ours)
    cells = [f"{statistics.median(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in (ours, stock)]
    cosine = rounds[0][0][1] @ rounds[0][1][1]
    print(f"| {arguments[2]} | {cells[0]} | {cells[1]} | {ratio:.1f} | {cosine:.4f} |")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("package")
    parser.add_argument("--variant", default="int8")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print(f"| First input | {options.variant} (s) | transformers (s) | Times as fast | Cosine |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        draw_images()[0].save(photo := Path(directory, "image.jpg"))
        ratios = [
            compare_cold_starts(options.runs, options.package, options.variant, kind, item)
            for kind, item in (("image", str(photo)), ("text", TEXTS[0]))
        ]
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
