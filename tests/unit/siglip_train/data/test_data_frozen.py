import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from siglip_eval.core.distributed import DistributedContext
from siglip_eval.core.errors import InputError
from siglip_eval.models.encoder import load_encoder
from siglip_train.data import pixels
from siglip_train.data.frozen import FrozenTowers
from siglip_train.data.mixture import open_mixture
from tests.support.data_helpers import (
    create_manifest_source,
    create_shard_source,
    create_textured_image,
    image_to_bytes,
    load_test_batches,
)
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture
def mixture(tmp_path):
    def draw(number):
        return image_to_bytes(create_textured_image(number, 16))

    texts = ["a red car", "two dogs", "a photo of a cat", "a dog"] * 3
    rows = [{"image": number, "caption": text} for number, text in enumerate(texts)]
    streamed = create_shard_source(tmp_path / "b", rows[5:], 3, draw, shuffle_shards=2)
    return open_mixture([create_manifest_source(tmp_path / "a", rows[:6], draw), streamed])


def prepare_towers(model, mixture, image=True, text=True):
    frozen = FrozenTowers(
        model, image=image, text=text, precision="float32", processes=DistributedContext()
    )
    frozen.precompute_embeddings(mixture)
    return frozen


@pytest.mark.parametrize(("image", "text"), [(True, False), (False, True), (True, True)])
def test_cached_vectors_are_the_towers_own(tiny_model, mixture, image, text):
    encoder = load_encoder(tiny_model())
    recipes = {"image_recipe": encoder.checkpoint.image, "text_recipe": encoder.checkpoint.text}
    frozen = prepare_towers(tiny_model(), mixture, image, text)
    cached = load_test_batches(mixture, 3, 8, **recipes, frozen=frozen, workers=2)
    for batch, raw in zip(cached, load_test_batches(mixture, 3, 8, **recipes), strict=True):
        for tower, is_frozen, got, inputs in (
            ("vision", image, batch.images, raw.images),
            ("text", text, batch.texts, raw.texts),
        ):
            expected = encoder.embed(tower, list(inputs.numpy())) if is_frozen else inputs.numpy()
            assert got.numpy().dtype == expected.dtype
            np.testing.assert_allclose(got, expected, atol=1e-5)
        assert all(torch.equal(ids, raw.labels[name]) for name, ids in batch.labels.items())


def test_a_second_run_embeds_nothing_and_epochs_decode_nothing(tiny_model, mixture, monkeypatch):
    assert prepare_towers(tiny_model(), mixture).computed == {"vision": 12, "text": 4}
    frozen = prepare_towers(tiny_model(), mixture)
    assert not frozen.computed
    monkeypatch.delattr(pixels, "ImagePreprocessor")
    text_recipe = load_encoder(tiny_model()).checkpoint.text
    assert len(load_test_batches(mixture, 4, 8, text_recipe=text_recipe, frozen=frozen)) == 4


def test_a_cache_that_is_deleted_under_a_run_is_named(tiny_model, mixture, private_cache):
    frozen = prepare_towers(tiny_model(), mixture, text=False)
    shutil.rmtree(private_cache)
    with pytest.raises(InputError, match="no longer in"):
        load_test_batches(mixture, 1, 13, frozen=frozen)


ONE_MACHINE = """
import os, sys
from pathlib import Path
from safetensors.torch import save_file
from siglip_eval.checkpoints.checkpoint import open_checkpoint
from siglip_eval.core.distributed import DistributedContext
from siglip_train.data.config import TrainingSource
from siglip_train.data.frozen import FrozenTowers
from siglip_train.data.mixture import open_mixture
from tests.support.data_helpers import load_test_batches

folder, model = map(Path, sys.argv[1:])
processes = DistributedContext(sharded=True)
os.environ["SIGLIP_CACHE"] = str(folder / f"cache-{processes.rank}")
mixture = open_mixture([TrainingSource(annotations=folder / "b", shuffle_shards=2)])
frozen = FrozenTowers(model, image=True, text=True, precision="float32", processes=processes)
frozen.precompute_embeddings(mixture)
assert frozen.computed == {"vision": 7, "text": 4}
text = open_checkpoint(model).text
[batch] = load_test_batches(
    mixture, 1, 14, text_recipe=text, frozen=frozen, rank=processes.rank, world=2
)
save_file({"images": batch.images, "texts": batch.texts}, folder / f"{processes.rank}.safetensors")
"""


@pytest.mark.verify
def test_two_ranks_with_caches_of_their_own_share_the_work(tiny_model, mixture, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += ["--local-addr=127.0.0.1", "--no-python", sys.executable, "-c", ONE_MACHINE]
    subprocess.run([*launch, tmp_path, tiny_model()], check=True, cwd=REPOSITORY_ROOT)
    streamed = open_mixture([mixture.sources[1].corpus.source])
    text = load_encoder(tiny_model()).checkpoint.text
    [whole] = load_test_batches(
        streamed, 1, 14, text_recipe=text, frozen=prepare_towers(tiny_model(), streamed)
    )
    parts = [load_file(tmp_path / f"{rank}.safetensors") for rank in range(2)]
    for name in ("images", "texts"):
        assert torch.equal(getattr(whole, name), torch.cat([part[name] for part in parts]))
