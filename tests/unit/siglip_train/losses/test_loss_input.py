import numpy as np
import pytest
import torch

from siglip_eval.core.errors import InputError
from siglip_train import loss_with_report, sigmoid_loss

VALID_ARGUMENTS = {
    "image_embeds": torch.ones(3, 4),
    "text_embeds": torch.ones(3, 4),
    "log_scale": 0,
    "bias": 0,
}
IDS = [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_embeds": torch.ones(4)}, r"image_embeds is .* shape \[4\]"),
        ({"text_embeds": np.ones((3, 4))}, "text_embeds is of type ndarray"),
        ({"text_embeds": torch.ones(3, 4).long()}, "floating-point"),
        ({"text_embeds": torch.ones(3, 5)}, "width 4 and text_embeds 5"),
        ({"text_embeds": torch.ones(3, 4, device="meta")}, "one device"),
        ({"text_embeds": torch.ones(5, 4)}, "3 images and 5 texts"),
        ({"image_embeds": torch.ones(0, 4), "text_embeds": torch.ones(0, 4)}, "empty"),
        ({"text_embeds": torch.ones(0, 4), "image_groups": IDS, "text_groups": []}, "one text"),
        ({"image_valid": [False] * 3}, "empty"),
        ({"log_scale": torch.ones(2)}, "log_scale .* one-element"),
        ({"bias": "low"}, "bias is of type str"),
        ({"image_groups": IDS}, "both image_groups and text_groups"),
        ({"text_items": IDS}, "both image_items and text_items"),
        ({"image_groups": [0, 1], "text_groups": IDS}, "Give 3 integers"),
        ({"image_groups": [0.0, 1.0, 2.0], "text_groups": IDS}, "Give 3 integers"),
        ({"image_groups": ["a", "b", "c"], "text_groups": IDS}, "image_groups cannot be read"),
        ({"image_valid": [1, 1, 0]}, "Give 3 booleans"),
        ({"positive_mask": torch.eye(3)}, "positive_mask is a torch.float32"),
        ({"ignore_mask": torch.ones(3).bool()}, r"booleans of \[3 images, texts\]"),
        ({"ignore_mask": torch.ones(3, 1).bool()}, "1 columns and there are 3 texts"),
        ({"positive_mask": torch.eye(3).bool(), "text_keys": IDS}, "Keys extend"),
        ({"known_pairs": [(0, 1)]}, "needs image_keys and text_keys"),
        ({"known_pairs": IDS, "image_keys": IDS, "text_keys": IDS}, "image key, text key"),
        ({"duplicates": "ignored"}, "Did you mean 'ignore'"),
        ({"tilesize": 2}, "Did you mean 'tile_size'"),
        ({"tile_size": 0}, "above 0"),
        ({"negatives": "hardest"}, "needs negative_ratio"),
        ({"negatives": "hardest", "negative_ratio": float("nan")}, "needs negative_ratio"),
        ({"negative_ratio": 2}, "a way to select"),
        ({"seed": -1}, "seed is -1"),
        ({"backend": "triton"}, "multiple of 8"),
    ],
)
def test_bad_input_names_cause_and_fix(change, message):
    with pytest.raises(InputError, match=message):
        sigmoid_loss(**{**VALID_ARGUMENTS, **change})


def test_unknown_objective():
    with pytest.raises(InputError, match="Valid values: sigmoid, softmax"):
        loss_with_report("clip", **VALID_ARGUMENTS)
