"""Labels on cases worked out by hand, read back from the gradient of the loss."""

import numpy as np
import pytest
import torch

from siglip_train import sigmoid_loss
from tests.support.problems import assert_close, make_problem


def infer_labels(images, texts, **options):
    """A string for each image: + for a positive, - for a negative, . for an ignored pair."""
    axes = torch.eye(images + texts)
    image = axes[:images].clone().requires_grad_()
    sigmoid_loss(image, axes[images:], 0.0, 0.0, tile_size=2, **options).backward()
    return ["".join("+.-"[int(x) + 1] for x in row.sign()) for row in image.grad[:, images:]]


def test_several_captions_and_an_image_without_any():
    seen = infer_labels(3, 4, image_groups=[5, 6, 7], text_groups=[6, 5, 6, 9])
    assert seen == ["-+--", "+-+-", "----"]


@pytest.mark.parametrize(
    ("duplicates", "expected"),
    [
        ("positive", ["+++-", "-+++"]),
        ("ignore", ["++.-", "-.++"]),
        ("negative", ["++--", "--++"]),
    ],
)
def test_a_shared_caption_never_chains(duplicates, expected):
    # A has captions 1 and 2, and B has 2 and 3: A must not match 3.
    groups = {"image_groups": [0, 1], "text_groups": [0, 0, 1, 1]}
    assert infer_labels(2, 4, **groups, text_keys=[1, 2, 2, 3], duplicates=duplicates) == expected


def test_duplicate_image_and_duplicate_caption_meet_in_one_step_only():
    # Rows 0 and 1 show one image; rows 1 and 2 have one caption.
    seen = infer_labels(3, 3, image_keys=[8, 8, 9], text_keys=[1, 2, 2])
    assert seen == ["+++", "+++", "-++"]


def test_known_pairs_bring_annotations_from_outside_the_batch():
    keys = {"image_keys": [8, 9], "text_keys": [1, 2]}
    assert infer_labels(2, 2, **keys, known_pairs=[(8, 2), (7, 1)]) == ["++", "-+"]
    assert infer_labels(2, 2, **keys, known_pairs=[]) == ["+-", "-+"]


def test_items_match_under_every_policy_and_minus_one_is_no_item():
    items = [4, 4, -1, -1]
    seen = infer_labels(4, 4, image_items=items, text_items=items, duplicates="negative")
    assert seen == ["++--", "++--", "--+-", "---+"]


def test_padding_annotates_nothing():
    valid = [True, True, False]
    keys = {"image_keys": [8, 9, 8], "text_keys": [1, 2, 2]}
    assert infer_labels(3, 3, **keys, image_valid=valid, text_valid=valid) == ["+-.", "-+.", "..."]


def test_positive_mask_replaces_the_diagonal_and_ignore_mask_wins():
    positive = [[False, True, True], [False, False, False]]
    ignore = [[False, False, True], [True, False, False]]
    assert infer_labels(2, 3, positive_mask=positive, ignore_mask=ignore) == ["-+.", ".--"]


@pytest.mark.parametrize("objective", ["sigmoid", "softmax"])
@pytest.mark.parametrize("backend", ["tiled", "dense"])
def test_padding_full_of_nan_changes_nothing(objective, backend):
    real, padded = make_problem(0, 5, 5), make_problem(0, 5, 5)
    padded.image, padded.text = (
        np.vstack([rows, np.full((3, 8), np.nan)]) for rows in (real.image, real.text)
    )
    padded.labels = {"image_valid": np.arange(8) < 5, "text_valid": np.arange(8) < 5}
    actual, _ = padded.run(objective, backend=backend, tile_size=3)
    assert not actual.image[5:].any() and not actual.text[5:].any()
    unpadded = actual._replace(image=actual.image[:5], text=actual.text[:5])
    assert_close(unpadded, real.expected(objective))
