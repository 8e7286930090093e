"""A source whose rows are all in memory, as a pool's are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from siglip_eval.data.image_files import build_bad_images_error
from siglip_eval.data.pool import Pool
from siglip_train.data.config import TrainingSource
from siglip_train.data.corpus import Corpus, EpochReader
from siglip_train.data.image_validation import find_undecodable_images
from siglip_train.data.negatives import attach_negatives
from siglip_train.data.random import RandomStream, create_rng
from siglip_train.data.samples import (
    Sample,
    SampleCounts,
    hash_samples,
    make_samples,
    select_anchors,
)


class InMemoryCorpus(Corpus):
    """A corpus whose samples are all in memory."""

    streamed = False

    def __init__(self, source: TrainingSource, pool: Pool, show_progress: bool = False) -> None:
        if errors := find_undecodable_images(pool.images, show_progress):
            raise build_bad_images_error(pool.images, errors)
        samples = make_samples(pool.images, pool.captions, pool.positives, pool.ignored)
        skipped = [(image.ref.name, error) for image, error in pool.skipped]
        super().__init__(source, SampleCounts.from_samples(samples), len(pool.excluded), skipped)
        self.samples = select_anchors(samples, self.label_captions)
        if source.hard_negatives:
            self.samples = attach_negatives(self.samples, source.hard_negatives, pool.hash)
        self.hash = hash_samples(self.samples)
        self._pool_hash, self._filtered_rows = pool.hash, pool.filtered_rows
        self._by_content: dict[str, list[Sample]] = defaultdict(list)
        for sample in self.samples:
            self._by_content[sample.image.sha256].append(sample)

    def iter_chunks(self) -> Iterator[list[Sample]]:
        """Yield all samples as one chunk."""
        yield self.samples

    def create_reader(self, seed: int, source_index: int) -> EpochReader:
        """Create a reader that permutes all samples in each epoch.

        Args:
            seed: The shuffle seed.
            source_index: The index in the mixture.

        Returns:
            The reader.
        """
        return _ShuffledReader(self.samples, seed, source_index)

    def find_by_hash(self, sha256: str) -> Sequence[Sample]:
        """Find the samples of an image file.

        Args:
            sha256: The file's hash.

        Returns:
            The matching samples.
        """
        return self._by_content.get(sha256, ())

    def describe(self) -> dict[str, Any]:
        """Return the manifest entry, with the pool hash and the hard negative count."""
        negatives = sum(len(sample.negatives) for sample in self.samples)
        filters = {"filtered_rows": self._filtered_rows} if self._filtered_rows else {}
        pool = {"pool_hash": self._pool_hash, "hard_negatives": negatives}
        return super().describe() | pool | filters


class _ShuffledReader(EpochReader):
    def __init__(self, samples: list[Sample], seed: int, source_index: int) -> None:
        self._samples, self._seed, self._source_index = samples, seed, source_index
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def read_samples(self, epoch: int, start: int, stop: int) -> list[Sample]:
        if epoch != self._epoch:
            rng = create_rng(self._seed, RandomStream.EPOCH_ORDER, self._source_index, epoch)
            self._epoch, self._order = epoch, rng.permutation(len(self._samples))
        return [self._samples[index] for index in self._order[start:stop].tolist()]
