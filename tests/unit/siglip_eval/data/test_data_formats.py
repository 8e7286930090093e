"""The same five pairs in every format: each is found by `init` and gives the same pool."""

import pytest

from siglip_eval.data.poolfile import open_pool
from siglip_eval.data.starter import init_pool
from tests.support.data_samples import (
    CAPTIONS,
    EXPECTED,
    PAIRS,
    create_embedded_image,
    create_named_png,
    get_pool_contents,
    load_source_pool,
    write_sample_csv,
    write_sample_file,
    write_sample_images,
    write_sample_jsonl,
    write_sample_parquet,
    write_sample_tar,
)

RECORDS = [{"image": name, "caption": caption} for name, caption in PAIRS]
GROUPED_RECORDS = [{"image": name, "caption": captions} for name, captions in CAPTIONS.items()]
TOKENS = "".join(f"{name}#{n}\t{caption}\n" for n, (name, caption) in enumerate(PAIRS))
FORMATS = {}


def register_format(write):
    FORMATS[write.__name__.removeprefix("write_")] = write
    return write


def iterate_tar_members(names):
    for name in names:
        yield name, create_named_png(name)
        yield name.replace(".png", ".txt"), "\n".join(CAPTIONS[name])


@register_format
def write_jsonl(root):
    write_sample_jsonl(write_sample_images(root) / "manifest.jsonl", RECORDS)


@register_format
def write_spreadsheet_csv(root):
    rows = [["\ufeffMy photos"], [], ["Caption", "Notes", "Image"]]
    rows += [[caption, "", f"photos\\{name}"] for name, caption in PAIRS] + [["", "", ""]]
    write_sample_csv(root / "photos.csv", rows, ";")
    write_sample_images(root / "photos")


@register_format
def write_caption_columns(root):
    rows = [
        ["image", "caption_1", "caption_2"],
        *([name, *captions] for name, captions in CAPTIONS.items()),
    ]
    write_sample_csv(write_sample_images(root) / "wide.csv", rows)


@register_format
def write_parquet_of_paths(root):
    write_sample_parquet(root / "manifest.parquet", RECORDS)
    write_sample_images(root / "images")


@register_format
def write_coco(root):
    ids = {name: index for index, name in enumerate(CAPTIONS)}
    images = [{"id": index, "file_name": name, "width": 3} for name, index in ids.items()]
    annotations = [
        {"id": index, "image_id": ids[name], "caption": caption}
        for index, (name, caption) in enumerate(PAIRS)
    ]
    directory = root / "annotations"
    write_sample_file(
        directory / "captions_val2017.json", {"images": images, "annotations": annotations}
    )
    write_sample_file(
        directory / "captions_train2017.json", {"images": images, "annotations": annotations[:1]}
    )
    write_sample_file(
        directory / "instances_val2017.json", {"images": images, "annotations": [{"bbox": []}]}
    )
    write_sample_images(root / "val2017")


@register_format
def write_karpathy(root):
    images = [
        {"filepath": "val2014", "filename": name, "split": "test", "imgid": number}
        | {"sentences": [{"raw": caption, "tokens": ["other"]} for caption in captions]}
        for number, (name, captions) in enumerate(CAPTIONS.items())
    ]
    images.append({"filename": "absent.png", "split": "restval", "sentences": [{"raw": "Spare"}]})
    write_sample_file(root / "dataset_coco.json", {"images": images, "dataset": "coco"})
    write_sample_images(root / "images" / "val2014")


@register_format
def write_karpathy_list(root):
    write_sample_file(write_sample_images(root) / "coco_karpathy_test.json", GROUPED_RECORDS)


@register_format
def write_flickr_tokens(root):
    text = root / "Flickr8k_text"
    spare = "9.png#0\tSpare\n2258277193_586949ec62.jpg.1#0\tNever released\n"
    write_sample_file(text / "Flickr8k.token.txt", TOKENS + spare)
    write_sample_file(text / "Flickr8k.lemma.token.txt", TOKENS.lower() + spare)
    write_sample_file(text / "Flickr_8k.testImages.txt", "\r\n".join(CAPTIONS))
    write_sample_file(text / "Flickr_8k.trainImages.txt", "9.png\n")
    write_sample_file(text / "readme.txt", "If you use this corpus, please cite it.")
    write_sample_images(root / "Flicker8k_Dataset")


@register_format
def write_kaggle_flickr8k(root):
    write_sample_csv(root / "captions.txt", [["image", "caption"], *PAIRS])
    write_sample_images(root / "Images")


@register_format
def write_clip_benchmark_flickr(root):
    lines = [f"{name},{caption}" for name, caption in [("image", "caption"), *PAIRS]]
    write_sample_file(write_sample_images(root) / "flickr30k_test_karpathy.txt", "\n".join(lines))


@register_format
def write_kaggle_flickr30k(root):
    lines = [f"{name}| {n}| {caption}" for n, (name, caption) in enumerate(PAIRS)]
    lines[-1] = lines[-1].replace("4| ", "4   ")
    write_sample_file(
        root / "results.csv", "\n".join(["image_name| comment_number| comment", *lines])
    )
    write_sample_images(root / "flickr30k_images")


@register_format
def write_open_clip_tsv(root):
    rows = [[root / "images" / name, caption] for name, caption in PAIRS]
    write_sample_csv(root / "data.csv", [["filepath", "title"], *rows], "\t")
    write_sample_images(root / "images")


@register_format
def write_text_beside_images(root):
    for name, content in iterate_tar_members(CAPTIONS):
        write_sample_file(root / "00000" / name, content)
    write_sample_file(root / "00000" / "notes.txt", "Not a caption")
    write_sample_file(root / "00000" / "._007.png", b"resource fork")


@register_format
def write_imagefolder(root):
    records = [{"file_name": name, "text": caption} for name, caption in PAIRS]
    write_sample_jsonl(write_sample_images(root / "test") / "metadata.jsonl", records)
    write_sample_jsonl(
        root / "train" / "metadata.jsonl", [{"file_name": "007.png", "text": "Spare"}]
    )


@register_format
def write_parquet_shards(root):
    records = [
        record | {"image": create_embedded_image(record["image"])} for record in GROUPED_RECORDS
    ]
    write_sample_parquet(root / "data" / "test-00000-of-00002.parquet", records[:1])
    write_sample_parquet(root / "data" / "test-00001-of-00002.parquet", records[1:])
    write_sample_file(root / "data" / "train-00000-of-00001.parquet", "never opened")


@register_format
def write_parquet_repeating_unnamed_images(root):
    records = [
        {"photo": create_embedded_image(name, path=False), "text": text} for name, text in PAIRS
    ]
    write_sample_parquet(root / "pairs.parquet", records, {"photo": {"_type": "Image"}})


@register_format
def write_clip_benchmark_shards(root):
    write_sample_tar(root / "test" / "0.tar", iterate_tar_members(list(CAPTIONS)[:2]))
    write_sample_tar(root / "test" / "1.tar", iterate_tar_members(list(CAPTIONS)[2:]))
    write_sample_file(root / "test" / "nshards.txt", "2\n")
    write_sample_file(root / "train" / "0.tar", "never opened")
    write_sample_file(root / "dataset_type.txt", "retrieval\n")


@register_format
def write_compressed_shard(root):
    write_sample_tar(
        root / "00000.tar.gz", [("README.txt", "About"), *iterate_tar_members(CAPTIONS)]
    )


@register_format
def write_shard_repeating_images(root):
    members = []
    for index, (name, caption) in enumerate(PAIRS):
        metadata = write_sample_file(
            root / ".scratch", {"image_id": name, "caption": caption}
        ).read_bytes()
        members += [(f"{index}.png", create_named_png(name)), (f"{index}.json", metadata)]
    write_sample_tar(root / "00000.tar", members)


@register_format
def write_qrels(root):
    write_sample_images(root / "corpus")
    write_sample_file(
        root / "queries.tsv", "".join(f"q{n}\t{text}\n" for n, (_, text) in enumerate(PAIRS))
    )
    lines = [f"q{n} 0 {name.removesuffix('.png')} 1\n" for n, (name, _) in enumerate(PAIRS)]
    write_sample_file(root / "qrels.txt", "".join(lines))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_pool(name, tmp_path):
    FORMATS[name](tmp_path / "set")
    _, pool = open_pool(init_pool(tmp_path / "set"))
    assert get_pool_contents(pool) == EXPECTED
    assert (len(pool.images), len(pool.captions)) == (3, 5)
    write_jsonl(tmp_path / "native")
    assert pool.hash == load_source_pool(annotations=tmp_path / "native" / "manifest.jsonl").hash


@pytest.mark.parametrize(
    ("dataset_name", "image_count", "caption_count"),
    [("coco500", 500, 2502), ("flickr4k", 500, 2500), ("ucm", 210, 1050), ("cifar10", 10_000, 0)],
)
def test_real_datasets_load_without_settings(
    dataset_name, image_count, caption_count, real_data, tmp_path
):
    config, pool = open_pool(init_pool(real_data / dataset_name, tmp_path))
    assert (len(pool.images), len(pool.captions)) == (image_count, caption_count)
    assert (config.zero_shot is not None) == (dataset_name == "cifar10")
