"""Editing a copy of a checkpoint, and comparing its embeddings with those of transformers."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image

from siglip_eval import load_encoder

TEXTS = ["a red circle", "two blue squares on white"]


def update_json(path, **changes):
    """Set keys in a JSON file. A dict is merged into an existing dict."""
    content = json.loads(path.read_text()) if path.exists() else {}
    for key, value in changes.items():
        is_merge = isinstance(value, dict) and isinstance(content.get(key), dict)
        content[key] = content[key] | value if is_merge else value
    path.write_text(json.dumps(content))


def read_state_dict(directory):
    tensors = safetensors.torch.load_file(directory / "model.safetensors")
    return {name: tensor.clone() for name, tensor in tensors.items()}


def update_tensors(directory, changes):
    """Set tensors in model.safetensors. None deletes one."""
    tensors = read_state_dict(directory) | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def assert_matches_model(source, model, texts=TEXTS):
    """Compare the toolkit's embeddings for `source` with the output of a transformers model."""
    encoder = load_encoder(source)
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1")
    image_recipe = encoder.checkpoint.image
    pixel_values = image_recipe.to_pixel_values(image_recipe.resize(Image.fromarray(pixels))[None])
    with torch.no_grad():
        expected = model.eval()(
            input_ids=torch.tensor(encoder.checkpoint.text.encode(texts)).long(),
            pixel_values=torch.tensor(pixel_values),
        )
    actual_images = encoder.encode_images([Image.fromarray(pixels)])
    np.testing.assert_allclose(actual_images, expected.image_embeds, atol=5e-5)
    if model.config.model_type != "clip":  # The tiny CLIP has an end token that transformers skips.
        np.testing.assert_allclose(encoder.encode_texts(texts), expected.text_embeds, atol=5e-5)


def load_model(directory):
    return transformers.AutoModel.from_pretrained(directory)
