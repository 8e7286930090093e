import json
import shutil

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer

from siglip_eval import InputError
from siglip_eval.checkpoints.checkpoint import open_checkpoint
from siglip_eval.pack.model_files import write_model_files
from tests.support import towers
from tests.support.checkpoint_helpers import assert_matches_model, load_model, update_json

TEXTS = [
    "a red zorblax",
    "zorblax on a white background",
    '  "a red" zorblax, zorblax! (blue)',
    "a <sks> car in <obj> tasks obj",
    "redzorblaxes and new york",
    "<obj>",
    "a red circle",
    "!",
    "",
]


def add_tokens(source, directory):
    shutil.copytree(source, directory)
    model, tokenizer = load_model(source), transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["zorblax", "<sks>", "new york"])
    tokenizer.add_tokens(["<obj>"], special_tokens=True)
    row_count = max(len(tokenizer), model.config.text_config.vocab_size)
    model.text_model.resize_token_embeddings(row_count, mean_resizing=False)
    model.config.text_config.vocab_size = row_count
    for part in (model, tokenizer):
        part.save_pretrained(directory)
    return directory


def tokenize_with_transformers(directory, texts=TEXTS):
    options = {"padding": "max_length", "truncation": True}
    length = open_checkpoint(directory).architecture.text_length
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return tokenizer(texts, max_length=length, **options)["input_ids"]


def tokenize_with_toolkit(directory, texts=TEXTS, recipe=None):
    return open_checkpoint(directory, recipe).text.encode(texts).tolist()


@pytest.mark.parametrize("family", ["siglip", "siglip2", "clip"])
def test_ids_equal_transformers_in_scoring_packaging_and_training(tiny_model, tmp_path, family):
    directory = add_tokens(tiny_model(family), tmp_path / "model")
    expected, checkpoint = tokenize_with_transformers(directory), open_checkpoint(directory)
    assert tokenize_with_toolkit(directory) == expected
    assert_matches_model(directory, load_model(directory), TEXTS)

    write_model_files(checkpoint, checkpoint.read_weights(), package := tmp_path / "package")
    assert tokenize_with_toolkit(package) == tokenize_with_transformers(package) == expected
    plain = Tokenizer.from_file(str(package / "tokenizer.json"))
    assert [encoding.ids for encoding in plain.encode_batch(TEXTS)] == expected
    assert open_checkpoint(package).text.describe() == checkpoint.text.describe()

    model = towers.build_test_model(tmp_path, checkpoint=str(directory))
    exported = towers.export_test_model(model, tmp_path / "export")
    for actual in (model.text_recipe.encode(TEXTS), np.array(tokenize_with_toolkit(exported))):
        # A CLIP text tower trains as a backbone, whose padding is -1.
        assert np.array_equal(actual[actual >= 0], np.array(expected)[actual >= 0])
    if family != "clip":
        assert tokenize_with_transformers(exported) == expected


def test_added_tokens_file_alone_is_read_and_changes_the_identity(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model(), tmp_path / "model")
    before = open_checkpoint(directory).text.describe()
    config = json.loads((path := directory / "tokenizer_config.json").read_text())
    config.pop("added_tokens_decoder", None)
    path.write_text(json.dumps(config))
    assert open_checkpoint(directory).text.describe() == before
    size = len(transformers.AutoTokenizer.from_pretrained(directory))
    update_json(directory / "added_tokens.json", zorblax=size)
    assert tokenize_with_toolkit(directory) == tokenize_with_transformers(directory)
    assert size in tokenize_with_toolkit(directory)[0]
    assert open_checkpoint(directory).text.describe() != before
    exported = towers.export_test_model(
        towers.build_test_model(tmp_path, checkpoint=str(directory)), tmp_path / "export"
    )
    assert tokenize_with_toolkit(exported) == tokenize_with_toolkit(directory)
    for index in (5, size + 3):
        update_json(directory / "added_tokens.json", zorblax=index)
        with pytest.raises(InputError, match=f"'zorblax' has id={index}"):
            tokenize_with_toolkit(directory)


def test_removing_punctuation_does_not_turn_a_token_into_a_word(tiny_model, tmp_path):
    directory = add_tokens(tiny_model("siglip2"), tmp_path / "model")
    token_id = transformers.AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids("<sks>")
    with_token, without_token = tokenize_with_toolkit(directory, ["a <sks>", "tasks"], "canonical")
    assert token_id in with_token and token_id not in without_token


def test_tokenizer_that_keeps_case_still_removes_punctuation(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model(), tmp_path / "model")
    update_json(directory / "tokenizer_config.json", do_lower_case=False)
    texts = ["A Red Car, (blue)!"]
    assert tokenize_with_toolkit(directory, texts) == tokenize_with_transformers(directory, texts)
