"""CLIP_benchmark's side of benchmarks/retrieval.py. It runs in the peers' environment."""

import json
import sys
import time

import numpy as np
import open_clip
import safetensors.torch
import torch
from clip_benchmark import cli
from clip_benchmark.metrics import zeroshot_retrieval


def run_full_command() -> None:
    """Its own command line. The last line printed is the seconds that `evaluate` took."""
    evaluate, seconds = zeroshot_retrieval.evaluate, []

    def timed_evaluate(*arguments: object, **options: object) -> dict:
        started = time.perf_counter()
        metrics = evaluate(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return metrics

    zeroshot_retrieval.evaluate = timed_evaluate
    if any(argument.startswith("hf-hub:timm/") for argument in sys.argv):
        # transformers 5 cannot load timm's copy of Google's vocabulary.
        open_clip.get_tokenizer = lambda _: open_clip.tokenizer.HFTokenizer(
            "google/siglip-base-patch16-224", context_length=64, clean="canonicalize"
        )
    cli.main()
    print(*seconds)


def write_random_weights(directory: str) -> None:
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{directory}")
    safetensors.torch.save_file(model.state_dict(), f"{directory}/open_clip_model.safetensors")


def time_scoring_stage(path: str) -> None:
    """Its own `evaluate`, in its default batches, with towers that hand vectors through."""
    stored = np.load(path)
    images, texts = torch.from_numpy(stored["images"]), torch.from_numpy(stored["texts"])
    rows = np.arange(len(texts)).reshape(len(images), -1).tolist()
    batches = [
        (images[start : start + 64], rows[start : start + 64])
        for start in range(0, len(images), 64)
    ]
    model = torch.nn.Identity()
    model.encode_image = model.encode_text = model.forward
    started = time.perf_counter()
    metrics = zeroshot_retrieval.evaluate(
        model, batches, lambda indices: texts[indices], "cpu", amp=False, recall_k_list=[1, 5, 10]
    )
    print(json.dumps({"seconds": time.perf_counter() - started, "metrics": metrics}))


if __name__ == "__main__":
    handler = {"score": time_scoring_stage, "weights": write_random_weights}.get(sys.argv[1])
    handler(sys.argv[2]) if handler else run_full_command()
