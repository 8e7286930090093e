import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from siglip_eval import InputError, load_encoder
from siglip_eval.core.storage import write_json
from siglip_eval.nn.inference import InferenceConfig

FAMILIES = ["siglip", "siglip2", "naflex", "clip"]
TEXTS = [
    "A Red Car",
    "two  blue_stars, 1.5 (on white)!",
    "Café ΟΔΟΣ 日本語",
    "a photo of " * 30,
]
PROCESSORS = {
    "siglip": "SiglipImageProcessorPil",
    "siglip2": "SiglipImageProcessorPil",
    "naflex": "Siglip2ImageProcessorPil",
    "clip": "CLIPImageProcessorPil",
}


def make_images():
    generator = np.random.default_rng(0)
    shapes = [(40, 120), (91, 30), (32, 32), (50, 47), (40, 120)]
    return [
        Image.fromarray(generator.integers(256, size=(*shape, 3), dtype="u1")) for shape in shapes
    ]


def reference_ids(model, texts, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    lowered = [text.lower() for text in texts]
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    return np.array(tokenizer(lowered, **options)["input_ids"])


def compute_reference(model, family, images, texts):
    network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    ids = reference_ids(model, texts, network.config.text_config.max_position_embeddings)
    processor = getattr(transformers, PROCESSORS[family]).from_pretrained(model)
    with torch.no_grad():
        output = network(input_ids=torch.tensor(ids), **processor(images, return_tensors="pt"))
        if family == "clip":
            # With an end token of id 2, transformers pools at the largest id, which is wrong here.
            states = output.text_model_output.last_hidden_state
            pooled = network.text_projection(states[range(len(ids)), (ids == 2).argmax(1)])
            output.text_embeds = torch.nn.functional.normalize(pooled)
    return output.image_embeds.numpy(), output.text_embeds.numpy()


@pytest.fixture
def editable(tiny_model, tmp_path):
    return lambda family="siglip": shutil.copytree(tiny_model(family), tmp_path / family)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("packed", [True, False])
def test_vectors_equal_transformers(tiny_model, family, packed, monkeypatch):
    if not packed:
        monkeypatch.setattr(InferenceConfig, "packs_weights", False)
    images, texts = compute_reference(tiny_model(family), family, make_images(), TEXTS)
    encoder = load_encoder(tiny_model(family))
    assert encoder.encode_texts(TEXTS).dtype == np.float32
    np.testing.assert_allclose(encoder.encode_images(make_images()), images, atol=2e-5)
    np.testing.assert_allclose(encoder.encode_texts(TEXTS), texts, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_close_to_float32_but_not_it(tiny_model, family):
    full, half = (load_encoder(tiny_model(family), precision=p) for p in ("float32", "bfloat16"))
    for method, inputs in (("encode_images", make_images()), ("encode_texts", TEXTS)):
        error = np.abs(getattr(full, method)(inputs) - getattr(half, method)(inputs)).max()
        assert 1e-5 < error < 0.05


def test_float32_holds_inside_a_callers_autocast(tiny_model):
    encoder = load_encoder(tiny_model("clip"))
    expected = encoder.encode_images(make_images())
    with torch.autocast("cpu"):
        assert np.array_equal(encoder.encode_images(make_images()), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_caption_embeds_the_same_alone_and_in_any_batch(tiny_model, family):
    encoder = load_encoder(tiny_model(family))
    others = [f"{'red ' * (number % 9)}{number}" for number in range(200)]
    alone = encoder.encode_texts(["a red car"])[0]
    np.testing.assert_allclose(encoder.encode_texts([*others, "a red car"])[-1], alone, atol=2e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", [None, "lowercase"])
def test_case_is_ignored_and_a_typed_end_token_is_text(tiny_model, family, recipe):
    text = load_encoder(tiny_model(family), text_recipe=recipe).checkpoint.text
    ids, truncated = text.encode_with_truncation_flags(["A Red Car", "a red car", "red " * 99])
    assert np.array_equal(ids[0], ids[1])
    assert truncated.tolist() == [False, False, True]
    assert ids[2, -1] == text.eos_token_id
    for token in ("</s>", "<eos>", "<|endoftext|>"):
        red, blue = (text.encode([f"{token} {word}"])[0].tolist() for word in ("red", "blue"))
        assert red[: red.index(text.eos_token_id)] != blue[: blue.index(text.eos_token_id)]


@pytest.mark.parametrize("family", ["siglip", "siglip2", "clip"])
def test_a_long_caption_gets_the_ids_of_tokenizing_it_whole(tiny_model, family):
    recipe, rng = load_encoder(tiny_model(family)).checkpoint.text, np.random.default_rng(0)
    # Spaces and punctuation can fill an opening, yet give too few tokens.
    words = ["a", "red", "circle", "Σ", "日本", "</s>", "\n", "!" * 40, " " * 60]
    texts = [" ".join(rng.choice(words, size)) for size in rng.integers(1, 120, 500)]
    texts += ["a " * count + " " * 500 + "red" for count in range(60)]
    encodings = recipe.tokenizer.encode_batch(texts)
    ids, truncated = recipe.encode_with_truncation_flags(texts)
    assert ids.tolist() == [encoding.ids for encoding in encodings]
    assert truncated.tolist() == [bool(encoding.overflowing) for encoding in encodings]


def test_long_captions_are_tokenized_a_few_at_a_time(tiny_model, monkeypatch):
    text, texts = load_encoder(tiny_model()).checkpoint.text, [*TEXTS, "red " * 999] * 9
    alone = [text.tokenizer.encode(caption) for caption in texts]
    monkeypatch.setattr(
        "siglip_eval.checkpoints.preprocessing.text_recipe._CHARACTER_CHUNK_SIZE", 1000
    )
    text.tokenizer = Mock(wraps=text.tokenizer)
    ids, truncated = text.encode_with_truncation_flags(texts)
    assert ids.tolist() == [encoding.ids for encoding in alone]
    assert truncated.tolist() == [bool(encoding.overflowing) for encoding in alone]
    chunks = [call.args[0] for call in text.tokenizer.encode_batch_fast.call_args_list]
    assert max(len("".join(chunk)) for chunk in chunks) < 5000
    assert text.encode([]).shape == (0, text.length)


def test_a_stored_recipe_can_keep_punctuation(editable):
    directory = editable()
    assert np.array_equal(*load_encoder(directory).checkpoint.text.encode(["1.5 L", "15 L"]))
    write_json(directory / "text_recipe.json", "text-recipe", {"recipe": "lowercase"})
    text = load_encoder(directory).checkpoint.text
    assert not np.array_equal(*text.encode(["1.5 L", "15 L"]))
    assert text.describe()["name"] == "lowercase"


def test_clip_vocabulary_without_tokenizer_json(editable, tiny_model):
    directory = editable("clip")
    model = json.loads((directory / "tokenizer.json").read_text())["model"]
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.json").write_text(json.dumps(model["vocab"]))
    (directory / "merges.txt").write_text(
        "#version: 0.2\n" + "\n".join(map(" ".join, model["merges"]))
    )
    ids = load_encoder(directory).checkpoint.text.encode(TEXTS)
    assert np.array_equal(ids, reference_ids(tiny_model("clip"), TEXTS, 40))


@pytest.mark.parametrize("family", FAMILIES)
def test_one_pixel_images_and_empty_lists(tiny_model, family):
    encoder = load_encoder(tiny_model(family))
    vectors = encoder.encode_images([Image.new("RGB", (1, 1), "red"), Image.new("1", (3, 1))])
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert (
        encoder.encode_images([]).shape == encoder.encode_texts([]).shape == (0, vectors.shape[1])
    )


def test_half_precision_shards_run_in_float32(editable):
    directory = editable()
    network = transformers.AutoModel.from_pretrained(directory).to(torch.bfloat16)
    (directory / "model.safetensors").unlink()
    network.save_pretrained(directory, max_shard_size="30KB")
    assert len(list(directory.glob("*.safetensors"))) > 1
    images, _ = compute_reference(directory, "siglip", make_images(), TEXTS)
    np.testing.assert_allclose(
        load_encoder(directory).encode_images(make_images()), images, atol=2e-5
    )


def test_a_pickle_gives_tensors_but_runs_no_code(editable, tiny_model):
    directory = editable()
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    torch.save(weights, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    assert (
        load_encoder(directory).checkpoint.metadata
        == load_encoder(tiny_model()).checkpoint.metadata
    )

    class MakesDirectory:
        def __reduce__(self):
            return (directory / "ran").mkdir, ()

    torch.save({"x": MakesDirectory()}, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        load_encoder(directory).encode_texts(["a"])
    assert not (directory / "ran").exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c.update(model_type="bert"), "model_type 'bert'"),
        ("config.json", lambda c: c["text_config"].update(num_hidden_layers=1), "more layers"),
        ("config.json", lambda c: c["text_config"].update(num_hidden_layers=3), "lacks the tensor"),
        ("config.json", lambda c: c["text_config"].update(vocab_size=5), "only 5 tokens"),
        ("config.json", lambda c: c["text_config"].update(hidden_act="gelu_x"), "Did you mean"),
        ("preprocessor_config.json", lambda c: c.update(size=64), "32-pixel squares"),
        ("preprocessor_config.json", lambda c: c.update(image_mean=[1, 2]), "malformed"),
    ],
)
def test_a_mismatched_config_is_rejected(editable, file, change, message):
    directory = editable()
    edit_json(directory / file, change)
    with pytest.raises(InputError, match=message):
        load_encoder(directory).encode_texts(["a red car"])


def test_every_bad_image_is_named(tiny_model, tmp_path):
    (tmp_path / "text.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"(?s)gone\.jpg.*text\.jpg"):
        load_encoder(tiny_model()).encode_images([tmp_path / "text.jpg", tmp_path / "gone.jpg"])


@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("google/siglip-base-patch16-224", "siglip"),
        pytest.param("google/siglip2-base-patch16-224", "siglip2", marks=pytest.mark.verify),
    ],
)
def test_released_models_equal_transformers_on_real_photos(real_data, model, family):
    annotations = json.loads((real_data / "coco500/captions.json").read_text())["annotations"]
    captions = [annotation["caption"] for annotation in annotations] + TEXTS
    paths = sorted((real_data / "coco500/images").iterdir())[:6]
    encoder = load_encoder(model)
    assert np.array_equal(
        encoder.checkpoint.text.encode(captions), reference_ids(model, captions, 64)
    )
    photos = [Image.open(path).convert("RGB") for path in paths]
    images, texts = compute_reference(model, family, photos, captions[-16:])
    assert np.vecdot(encoder.encode_images(paths), images).min() >= 0.99999
    assert np.vecdot(encoder.encode_texts(captions[-16:]), texts).min() >= 0.99999


def test_the_timm_port_is_googles_model_bit_for_bit(real_data):
    timm, google = map(load_encoder, ["timm/ViT-B-16-SigLIP", "google/siglip-base-patch16-224"])
    ported, original = timm.checkpoint.read_weights(), google.checkpoint.read_weights()
    assert ported.keys() == original.keys()
    assert all(torch.equal(ported[name].ravel(), original[name].ravel()) for name in original)
    assert timm.checkpoint.architecture == google.checkpoint.architecture
    assert timm.checkpoint.image == google.checkpoint.image
    texts = [*TEXTS, "a </s> <extra_id_3> b"]
    assert np.array_equal(timm.encode_texts(texts), google.encode_texts(texts))
    assert np.array_equal(
        timm.encode_images(make_images()[:1]), google.encode_images(make_images()[:1])
    )
