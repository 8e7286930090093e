"""Recall and false pairs for trimmed, centre-cropped and padded copies.

    python benchmarks/audit_crops.py recall IMAGE_DIRECTORY [--copies 50]
    python benchmarks/audit_crops.py pairs POOL...

`recall` plants copies, and looks for them with the audit's search and with image signatures.
`pairs` lists what the search for crops adds on unmodified data, and matches every second image
against the signatures of the others.
"""

import argparse
import hashlib
import io
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from pathlib import Path

from PIL import Image, ImageOps

from siglip_eval.data.dedup.search import find_duplicates
from siglip_eval.data.dedup.signatures import SignatureMatcher, compute_signatures
from siglip_eval.data.discovery.pool_config import resolve_pool_config
from siglip_eval.data.entries import PoolImage
from siglip_eval.data.image_decoding import decode_image
from siglip_eval.data.rows import ImageRef

type Pairs = set[tuple[int, int]]

RNG = random.Random(2)


def trim_image(image: Image.Image, fractions: Sequence[float] = ()) -> Image.Image:
    """Trim `fractions` from the four sides; by default a random 0 to 10% from each."""
    fractions = fractions or [RNG.uniform(0, 0.1) for _ in range(4)]
    borders = (int(part * side) for part, side in zip(fractions, image.size * 2, strict=True))
    return ImageOps.crop(image, tuple(borders))


def pad_image(image: Image.Image) -> Image.Image:
    """Pad to a square with black, white, grey or a random colour."""
    color = RNG.choice(["black", "white", "gray", tuple(RNG.choices(range(256), k=3))])
    return ImageOps.pad(image, (max(image.size),) * 2, color=color)


def shrink_image(image: Image.Image) -> Image.Image:
    """Resize to a random 50 to 90%."""
    return ImageOps.scale(image, RNG.uniform(0.5, 0.9))


# Each transform with its JPEG quality.
TRANSFORMS: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {
    "Half size": (lambda image: ImageOps.scale(image, 0.5), 40),
    "Trimmed by 1 or 2 pixels": (lambda image: ImageOps.crop(image, RNG.choice([1, 2])), 85),
    "Trimmed by 0 to 10% a side": (trim_image, 85),
    "Trimmed by 10% on 1 to 4 sides": (
        lambda image: trim_image(image, RNG.sample([0.1] * 4 + [0] * 3, 4)),
        85,
    ),
    "Trimmed, resized": (lambda image: shrink_image(trim_image(image)), 60),
    "Trimmed, mirrored": (lambda image: ImageOps.mirror(trim_image(image)), 85),
    "Centre square": (lambda image: ImageOps.fit(image, (min(image.size),) * 2), 85),
    "Centre square, resized": (
        lambda image: shrink_image(ImageOps.fit(image, (min(image.size),) * 2)),
        60,
    ),
    "Padded square": (pad_image, 85),
    "Padded square, resized": (lambda image: shrink_image(pad_image(image)), 60),
}


def wrap_bytes(data: bytes) -> PoolImage:
    """Wrap an encoded image."""
    return PoolImage("", ImageRef("", Path(), data=data), "", hashlib.sha256(data).hexdigest())


def encode_image(image: Image.Image, quality: int) -> PoolImage:
    """Encode `image` as a JPEG."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return wrap_bytes(buffer.getvalue())


def find_pairs(images: Sequence[PoolImage], cropped: bool = True) -> Pairs:
    """Return all pairs of indices that the audit's search puts in one set."""
    members = defaultdict(list)
    for index, set_id in enumerate(find_duplicates(images, cropped=cropped).sets.tolist()):
        members[set_id].append(index)
    return {pair for indices in members.values() for pair in combinations(indices, 2)}


def match_signatures(images: Sequence[PoolImage], stored: Sequence[PoolImage]) -> Pairs:
    """Match `images` against the signatures of `stored`."""
    return set(SignatureMatcher(images).find_matches(compute_signatures(stored)))


def measure_recall(directory: Path, copy_count: int) -> None:
    """Print the percentage of planted copies found. Each copy has its own original."""
    originals = [wrap_bytes(path.read_bytes()) for path in sorted(directory.iterdir())]
    RNG.shuffle(originals)
    names = (list(TRANSFORMS) * copy_count)[: len(originals)]
    copies = []
    for index, name in enumerate(names):
        image = decode_image(originals[index].ref.read())
        if "square" in name and image.width == image.height:  # The transform would do nothing.
            image = image.crop((0, 0, image.width, int(image.height * RNG.uniform(0.56, 0.8))))
            originals[index] = encode_image(image, 90)
        transform, quality = TRANSFORMS[name]
        copies.append(encode_image(transform(image), quality))
    sources = [*range(len(originals)), *range(len(copies))]
    results = {
        "audit": {(sources[i], sources[j]) for i, j in find_pairs(originals + copies)},
        "signature of the original": match_signatures(copies, originals),
        "signature of the copy": match_signatures(originals, copies),
    }
    print(f"{len(originals):,} images, {len(copies):,} copies |", " | ".join(results))
    hits = [Counter(names[i] for i, j in pairs if i == j) for pairs in results.values()]
    for name, count in Counter(names).items():
        print(name, *(f"{100 * counts[name] / count:.0f}" for counts in hits), sep=" | ")
    print("All", *(f"{100 * counts.total() / len(names):.1f}" for counts in hits), sep=" | ")
    other_counts = (
        len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) for pairs in results.values()
    )
    print("Pairs not planted", *other_counts, sep=" | ")


def list_pairs(paths: Iterable[Path]) -> None:
    """Print the pairs in the pools at `paths` that only the crop search or signatures find."""
    images = [image for path in paths for image in resolve_pool_config(path).load().images]
    plain = find_pairs(images, cropped=False)
    print(f"{len(images):,} images, {len(plain)} pairs without the search for crops")
    matches = match_signatures(images[::2], images[1::2])
    signature_pairs = {(min(2 * i, 2 * j + 1), max(2 * i, 2 * j + 1)) for i, j in matches}
    for name, pairs in (("audit", find_pairs(images)), ("signatures", signature_pairs)):
        print(f"{name}: {len(pairs)} pairs, of which {len(pairs - plain)} are additional")
        for pair in sorted(pairs - plain):
            print(" ", *(images[index].ref.location for index in pair))


def main() -> None:
    """Run the step named on the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["recall", "pairs"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=50, help="copies for each transform")
    arguments = parser.parse_args()
    if arguments.step == "recall":
        for path in arguments.paths:
            measure_recall(path, arguments.copies)
    else:
        list_pairs(arguments.paths)


if __name__ == "__main__":
    main()
