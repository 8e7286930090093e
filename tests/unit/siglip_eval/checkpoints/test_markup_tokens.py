"""SigLIP 2's tokens such as '<b>' under the 'canonical' text recipe."""

import json
import shutil

from siglip_eval.checkpoints.checkpoint import open_checkpoint


def copy_with_markup_token(source, directory, normalized):
    path = shutil.copytree(source, directory) / "tokenizer.json"
    stored = json.loads(path.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["<b>"] = vocabulary.pop("".join(stored["model"]["merges"].pop()))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    token = {"id": vocabulary["<b>"], "content": "<b>", "normalized": normalized}
    stored["added_tokens"].append(token | flags)
    path.write_text(json.dumps(stored))
    return directory


def test_identity_changes_only_where_token_ids_changed(tiny_model, tmp_path):
    source = copy_with_markup_token(tiny_model("siglip2"), tmp_path / "source", normalized=False)
    # 0.2.1 saved its tokenizers with this flag set.
    saved = copy_with_markup_token(tiny_model("siglip2"), tmp_path / "saved", normalized=True)
    for directory, is_changed in ((source, True), (saved, False)):
        text = open_checkpoint(directory, "canonical").text
        assert ("markup_tokens" in text.describe()) == is_changed
        assert (text.tokenizer.token_to_id("<b>") not in text.encode(["blue"])) == is_changed
    assert "markup_tokens" not in open_checkpoint(source).text.describe()
