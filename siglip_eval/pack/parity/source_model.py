"""A checkpoint as transformers loads it from the user's own directory.

Parity's reference must not pass through this toolkit's loader, or a fault in that loader would
be on both sides of the comparison.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from siglip_eval.checkpoints.checkpoint import Checkpoint
from siglip_eval.checkpoints.files import ADAPTER_CONFIG
from siglip_eval.checkpoints.formats import dual_encoder
from siglip_eval.checkpoints.transformers_import import quiet_transformers
from siglip_eval.checkpoints.weight_files import WEIGHT_FILES
from siglip_eval.checkpoints.weights import Weights
from siglip_eval.core.errors import CheckFailed, format_list

_SCALARS = ("logit_scale", "logit_bias")
_MAX_LISTED_TENSORS = 6


def load_source_model(checkpoint: Checkpoint, weights: Weights) -> Any:
    """Load a checkpoint with `AutoModel.from_pretrained`, leaving any adapter unmerged.

    Args:
        checkpoint: The checkpoint, whose files have been downloaded.
        weights: The result of `checkpoint.read_weights()`.

    Returns:
        The float32 model in evaluation mode, or None for a format that transformers cannot read:
        open_clip, a model with backbones, or a training script's weight file.

    Raises:
        CheckFailed: If transformers does not use exactly the stored tensors.
        InputError: If transformers cannot load the directory.
    """
    files = checkpoint.files
    default_name = next((name for name in WEIGHT_FILES if name in files.names), None)
    directory = checkpoint.base_weight_paths[0].parent
    if (
        checkpoint.from_open_clip
        or checkpoint.config["model_type"] == dual_encoder.MODEL_TYPE
        or weights.was_renamed
        or files.weights_name not in (None, default_name)
    ):
        return None
    with (
        quiet_transformers(files.name) as library,
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        _hide_adapter(directory) if checkpoint.has_adapter else nullcontext(directory) as base,
    ):
        torch.default_generator.manual_seed(0)
        model, report = library.AutoModel.from_pretrained(
            base,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        mismatched = {entry[0] for entry in report["mismatched_keys"]}
        # open_clip stores these without a dimension, as do packages that 0.2.1 built from it.
        for name in mismatched.intersection(_SCALARS):
            getattr(model, name).data.fill_(float(weights[name]))
        if checkpoint.has_adapter:
            model = _attach_adapter(model, checkpoint)
    problems = [
        f"{name} is {problem}"
        for problem, names in (
            ("missing", report["missing_keys"]),
            ("unused", set(report["unexpected_keys"]).difference(_SCALARS)),
            ("of another shape than the config states", mismatched.difference(_SCALARS)),
        )
        for name in sorted(names)[:_MAX_LISTED_TENSORS]
    ]
    if problems:
        raise CheckFailed(
            f"transformers cannot load {files.name} as the reference:{format_list(problems)}Save "
            "the model again with `save_pretrained`, which writes a matching config."
        )
    return model.requires_grad_(False).eval()


@contextmanager
def _hide_adapter(directory: Path) -> Iterator[Path]:
    """transformers would apply the adapter itself, and it drops DoRA's magnitude vectors."""
    if not (directory / ADAPTER_CONFIG).exists():
        yield directory
        return
    with TemporaryDirectory() as temporary_directory:
        for path in directory.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(temporary_directory, path.name).symlink_to(path.absolute())
        yield Path(temporary_directory)


def _attach_adapter(model: Any, checkpoint: Checkpoint) -> Any:
    import peft

    row_count = checkpoint.architecture.vocabulary
    if row_count > model.config.text_config.vocab_size:
        model.text_model.resize_token_embeddings(row_count, mean_resizing=False)
    directory = str(checkpoint.files.path(ADAPTER_CONFIG).parent)
    config = peft.PeftConfig.from_pretrained(directory)
    # The task's wrapper class expects a language model.
    config.task_type = None
    adapted = peft.PeftModel.from_pretrained(model, directory, config=config, torch_device="cpu")
    return adapted.get_base_model()
