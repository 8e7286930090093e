"""One of several gloo ranks. It runs every scenario and stores how each ended."""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from siglip_eval.core.distributed import shutdown_process_group
from siglip_eval.core.errors import InputError
from siglip_train import SigLipLoss, loss_with_report, sigmoid_loss
from siglip_train.losses.batch import Batch
from siglip_train.losses.ranks import DistributedCommunicator
from tests.support.problems import (
    FEATURES,
    PeakMemory,
    Problem,
    assert_close,
    assert_counts,
    get_loss_and_gradients,
    make_problem,
)


def my_rows(rows, seed, group=None):
    """A random share, which is sometimes empty."""
    cuts = np.random.default_rng(seed).integers(rows + 1, size=dist.get_world_size(group) - 1)
    edges, rank = [0, *sorted(cuts), rows], dist.get_rank(group)
    return slice(edges[rank], edges[rank + 1])


def my_part(problem, images, texts):
    labels = {
        name: ids if name == "known_pairs" else ids[texts if name.startswith("text") else images]
        for name, ids in problem.labels.items()
    }
    # A rank without padding need not say so.
    labels = {name: ids for name, ids in labels.items() if "valid" not in name or not ids.all()}
    part = Problem(problem.image[images], problem.text[texts], problem.log_scale, problem.bias)
    part.labels = labels
    return part


def my_share_of(answer, images, texts, group=None):
    size = dist.get_world_size(group)
    return answer._replace(image=answer.image[images] * size, text=answer.text[texts] * size)


def equals_oracle(objective, exchange, group=None):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        features = FEATURES if seed == 0 else [name for name in FEATURES if rng.random() < 0.5]
        problem = make_problem(seed, 14, 17, features)
        images = my_rows(14, seed, group)
        texts = my_rows(17, seed + 100, group) if "groups" in features else images
        choice = {"duplicates": ["positive", "ignore", "positive", "negative"][seed % 4]}
        if seed % 3 == 2:
            choice.update(negatives=["hardest", "easiest"][seed % 2], negative_ratio=1.5)
        found, report = my_part(problem, images, texts).run(
            objective, exchange=exchange, tile_size=4, process_group=group, **choice
        )
        expected = problem.expected(objective, **choice)
        assert_close(found, my_share_of(expected, images, texts, group))
        assert_counts(report, problem, **choice)


def subgroups():
    ranks = list(range(dist.get_world_size()))
    groups = [dist.new_group(members) for members in (ranks[:1], ranks[1:])]
    equals_oracle("sigmoid", "ring", groups[dist.get_rank() > 0])


def samples_as_one_process_with_rank_zeros_seed():
    problem, rows = make_problem(0, 15, 15), my_rows(15, 3)
    choice = {"negatives": "uniform", "negative_ratio": 3}
    found, _ = my_part(problem, rows, rows).run(seed=7 + dist.get_rank(), **choice)
    alone, _ = problem.run(seed=7, exchange="local", **choice)
    assert_close(found, my_share_of(alone, rows, rows))


def triton_on_the_ring():
    problem, rows = make_problem(0, 15, 15), my_rows(15, 3)
    found, _ = my_part(problem, rows, rows).run(dtype=torch.float32, backend="triton")
    assert_close(found, my_share_of(problem.expected(), rows, rows), 1e-5)


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.text = (torch.nn.Linear(8, 8).double() for _ in range(2))
        self.log_scale, self.bias = (torch.nn.Parameter(torch.tensor([x])) for x in (2.0, -3.0))

    def forward(self, problem):
        image, text = torch.tensor(problem.image), torch.tensor(problem.text)
        return self.image(image), self.text(text), self.log_scale.clone(), self.bias.clone()


def ddp_equals_one_process(objective):
    problem, rows = make_problem(0, 13, 13, ["keys"]), my_rows(13, 5)
    alone, wrapped = Towers(), DistributedDataParallel(Towers())
    part = my_part(problem, rows, rows)
    for _ in range(2):  # DDP complains of an unused parameter only at the next step.
        loss_with_report(objective, *wrapped(part), **part.labels)[0].backward()
        options = {"exchange": "local", "backend": "dense", **problem.labels}
        loss_with_report(objective, *alone(problem), **options)[0].backward()
    for mine, single in zip(wrapped.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, single.grad)


def drop_in_module(compiled=False):
    problem, rows = make_problem(0, 12, 12).rounded(torch.float64), my_rows(12, 2)
    leaves = my_part(problem, rows, rows).leaves()
    module = SigLipLoss(rank=dist.get_rank(), world_size=dist.get_world_size(), dist_impl="bidir")
    if compiled:
        module = torch.compile(module, backend="eager")
    loss = module(leaves[0], leaves[1], leaves[2].exp(), leaves[3])
    expected = problem.expected(normalize=False)
    assert_close(get_loss_and_gradients(loss, leaves), my_share_of(expected, rows, rows))


def still_works():
    axes = torch.eye(2)
    loss = sigmoid_loss(axes[:1], axes[1:], 0.0, 0.0)
    assert loss.item() == pytest.approx(dist.get_world_size() * np.log(2))


def bad_input_ends_all_ranks():
    rows, last = torch.ones(2, 4), dist.get_rank() == dist.get_world_size() - 1
    for change, message in [
        ({"image_valid": [True]}, "Give 2 booleans"),
        ({"ignore_mask": torch.ones(2, 2).bool()}, "in rank order"),
        ({"duplicates": "ignore"}, "ranks call the loss differently"),
        ({"text_keys": [1, 2]}, "ranks call the loss differently"),
        ({"backend": "dense"}, "one process"),
    ]:
        with pytest.raises(InputError, match=message):
            sigmoid_loss(rows, rows, 0, 0, **(change if last else {}))
    # Only Triton follows autocast on a CPU, and beside a GPU its interpreter is off.
    if not torch.cuda.is_available():
        autocast = torch.autocast("cpu", torch.float16, enabled=last)
        with autocast, pytest.raises(InputError, match="ranks call the loss differently"):
            sigmoid_loss(*torch.ones(2, 2, 8), 0, 0, backend="triton")
    with pytest.raises(InputError, match="empty"):
        sigmoid_loss(rows[:0], rows[:0], 0, 0)
    still_works()


def a_crash_midway_ends_all_ranks(objective, exchange):
    rows, real = torch.ones(2, 4, requires_grad=True), Batch.compute_cosines

    def cosines(batch, tile):
        if dist.get_rank() == 1 and tile.owner == 0:
            raise torch.OutOfMemoryError("planted")
        return real(batch, tile)

    with (
        mock.patch.object(Batch, "compute_cosines", cosines),
        pytest.raises(RuntimeError, match="planted"),
    ):
        loss_with_report(objective, rows, rows, 0, 0, exchange=exchange)
    still_works()


def the_next_block_is_sent_before_the_work_and_awaited_after():
    events, real = [], DistributedCommunicator._send_recv

    def pass_on(self, block, rows, tag):
        wait = real(self, block, rows, tag)
        if "embeds" not in block:
            return wait
        events.append("send")
        return lambda: events.append("wait") or wait()

    size = dist.get_world_size()
    with mock.patch.object(DistributedCommunicator, "_send_recv", pass_on):
        block = {"embeds": torch.ones(1, 2)}
        DistributedCommunicator(None, gather=False).visit_blocks(
            block, [1] * size, lambda *_: events.append("work")
        )
    assert events == ["send", "work", "wait"] * (size - 1) + ["work"]


def peak_memory(exchange):
    image, text = (torch.randn(64, 256, requires_grad=True) for _ in range(2))
    keys = torch.arange(64)
    with PeakMemory() as memory:
        sigmoid_loss(image, text, 0, 0, text_keys=keys, exchange=exchange, tile_size=32).backward()
    return memory.peak


SCENARIOS = {
    **{
        f"{scenario.__name__}-{objective}-{exchange}": partial(scenario, objective, exchange)
        for scenario in (equals_oracle, a_crash_midway_ends_all_ranks)
        for objective in ("sigmoid", "softmax")
        for exchange in ("ring", "gather")
    },
    **{f"ddp-{name}": partial(ddp_equals_one_process, name) for name in ("sigmoid", "softmax")},
    **{f"memory-{name}": partial(peak_memory, name) for name in ("ring", "gather")},
    "compiled": partial(drop_in_module, compiled=True),
    **{
        scenario.__name__: scenario
        for scenario in (
            subgroups,
            samples_as_one_process_with_rank_zeros_seed,
            drop_in_module,
            bad_input_ends_all_ranks,
            the_next_block_is_sent_before_the_work_and_awaited_after,
            *([triton_on_the_ring] if sys.platform == "linux" else []),
        )
    },
}


def main(directory, rank, size):
    store = (directory / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=size, rank=rank)
    results = {}
    for name, scenario in SCENARIOS.items():
        try:
            results[name] = {"value": scenario()}
        except BaseException:
            results[name] = {"failure": traceback.format_exc()}
            break  # The ranks may be out of step now.
    (directory / f"{rank}.json").write_text(json.dumps(results))
    shutdown_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
