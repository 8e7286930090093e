"""Training applies the same column checks and row filters as scoring, streamed or not."""

import pytest

from siglip_eval.core.errors import InputError
from siglip_train.data.mixture import open_mixture
from tests.support.data_helpers import create_manifest_source, create_shard_source

ROWS = [{"image": n, "caption": f"photo {n}", "label": n % 2, "lang": "en"} for n in range(8)]


@pytest.fixture(params=["manifest", "shards"])
def open_rows(request, tmp_path):
    def open_source(rows, **settings):
        if request.param == "shards":
            return open_mixture([create_shard_source(tmp_path, rows, 4, **settings)])
        return open_mixture([create_manifest_source(tmp_path, rows, **settings)])

    return open_source


def test_false_pairs_are_an_error_until_filtered(open_rows, caplog):
    with pytest.raises(InputError, match=r"where: \{label: '1'\}"):
        open_rows(ROWS)
    mixture = open_rows(ROWS, where={"label": 1})
    assert sorted(mixture.captions()) == [f"photo {n}" for n in (1, 3, 5, 7)]
    assert mixture.build_manifest()["sources"][0]["filtered_rows"] == {"label=0": 4}
    assert "Rows removed by filters: 4" in caplog.text


@pytest.mark.parametrize("key", ["where", "where_not"])
def test_filter_on_an_unknown_column_is_an_error(open_rows, key):
    with pytest.raises(InputError, match="no column 'lnag'"):
        open_rows(ROWS, ignore_columns=["label"], **{key: {"lnag": "en"}})


def test_null_and_empty_captions_can_be_filtered(open_rows):
    rows = [{"image": n, "caption": text} for n, text in enumerate(["a cat", "null", "a dog", ""])]
    with pytest.raises(InputError, match="null markers"):
        open_rows(rows[:3])
    mixture = open_rows(rows, where_not={"caption": ["null", ""]})
    assert sorted(mixture.captions()) == ["a cat", "a dog"]
