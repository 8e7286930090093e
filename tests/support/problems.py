"""Seeded batches with every kind of label, and comparing a loss with the oracle on them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from siglip_train import loss_with_report
from siglip_train.losses import oracle

FEATURES = ("groups", "items", "keys", "known", "padding", "masks")


@dataclass
class Problem:
    image: np.ndarray
    text: np.ndarray
    log_scale: float
    bias: float
    labels: dict = field(default_factory=dict)

    def leaves(self, dtype=torch.float64, device="cpu"):
        scalar_dtype = torch.promote_types(dtype, torch.float32)
        values = self.image, self.text, self.log_scale, self.bias
        return [
            torch.tensor(value, dtype=kind, device=device, requires_grad=True)
            for value, kind in zip(values, [dtype] * 2 + [scalar_dtype] * 2, strict=True)
        ]

    def rounded(self, dtype):
        """The same problem with unit embeddings that `dtype` holds exactly."""
        image, text = (
            torch.tensor(oracle.normalize_rows(rows)).to(dtype).double().numpy()
            for rows in (self.image, self.text)
        )
        return Problem(image, text, self.log_scale, self.bias, self.labels)

    def pairs(self, duplicates="positive", negatives="all", negative_ratio=None):
        diagonal = {"image_groups": range(len(self.image)), "text_groups": range(len(self.text))}
        pairs = oracle.label_pairs(**{**diagonal, **self.labels}, duplicates=duplicates)
        if negatives == "all":
            return pairs
        cosines = oracle.normalize_rows(self.image) @ oracle.normalize_rows(self.text).T
        sign = {"hardest": 1, "easiest": -1}[negatives]
        return keep_ranked(pairs, sign * cosines, negative_ratio)

    def expected(self, objective="sigmoid", normalize=True, **choice):
        values = self.image, self.text, self.log_scale, self.bias
        return oracle.compute_loss_and_gradients(
            *values, self.pairs(**choice), objective, normalize
        )

    def run(self, objective="sigmoid", dtype=torch.float64, device="cpu", **options):
        leaves = self.leaves(dtype, device)
        loss, report = loss_with_report(objective, *leaves, **self.labels, **options)
        return get_loss_and_gradients(loss, leaves), report


def keep_ranked(pairs, difficulty, ratio):
    """Keep the `ratio` most difficult negatives per positive. Ties share the places left."""
    ranked = np.sort(difficulty[pairs.negative > 0])[::-1]
    places = min(round(ratio * pairs.positive.sum()), len(ranked))
    if places == 0:
        return pairs._replace(negative=np.zeros_like(pairs.negative))
    last = ranked[places - 1]
    share = (places - (ranked > last).sum()) / (ranked == last).sum()
    kept = (difficulty > last) + share * (difficulty == last)
    return pairs._replace(negative=pairs.negative * kept)


def get_loss_and_gradients(loss, leaves):
    found = loss, *torch.autograd.grad(loss, leaves)
    return oracle.LossAndGradients(*[value.detach().double().cpu().numpy() for value in found])


def make_problem(seed, images, texts, features=(), width=8):
    """Ids come from small ranges, so that they collide. They need all 64 bits to tell apart."""
    rng = np.random.default_rng(seed)

    def ids(rows, kinds):
        return (rng.integers(max(kinds, 1), size=rows) - 2) << 40

    labels = {}
    if "groups" in features:
        labels.update(image_groups=ids(images, images), text_groups=ids(texts, images))
    else:
        texts = images
    for side, rows in (("image", images), ("text", texts)):
        if "items" in features:
            labels[f"{side}_items"] = np.where(rng.random(rows) < 0.5, -1, ids(rows, 4))
        if "keys" in features or "known" in features:
            labels[f"{side}_keys"] = ids(rows, rows)
        if "padding" in features:
            labels[f"{side}_valid"] = rng.random(rows) < 0.7
            labels[f"{side}_valid"][rng.integers(rows)] = True
    if "known" in features:
        labels["known_pairs"] = np.stack([ids(5, images), ids(5, texts)], axis=1)
    if "masks" in features:
        labels["ignore_mask"] = rng.random((images, texts)) < 0.15
        if "groups" in features:
            labels["positive_mask"] = rng.random((images, texts)) < 0.1
    image, text = rng.normal(size=(images, width)), rng.normal(size=(texts, width))
    return Problem(image, text, rng.uniform(0, 3), rng.uniform(-6, 1), labels)


def assert_close(found, expected, tolerance=1e-10):
    for name, got, wanted in zip(expected._fields, found, expected, strict=True):
        assert np.shape(got) == np.shape(wanted), name
        distance = np.linalg.norm(got - wanted)
        assert distance <= tolerance * (np.linalg.norm(wanted) + 1e-3), f"{name}: {distance}"


def assert_counts(report, problem, **choice):
    pairs, figures = problem.pairs(**choice), report.to_dict()
    real_texts = problem.labels.get("text_valid", np.ones(len(problem.text))).sum()
    positives, negatives = round(pairs.positive.sum()), round(pairs.negative.sum())
    assert figures["divisor"] == pairs.anchor_count
    assert (figures["positive_pairs"], figures["negative_pairs"]) == (positives, negatives)
    assert figures["ignored_pairs"] == pairs.anchor_count * real_texts - positives - negatives


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by the tensors that operations return inside the block."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self._live = {key: size for key, size in self._live.items() if not key.expired()}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self._live[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result
