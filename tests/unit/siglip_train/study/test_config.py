import pytest

from siglip_eval.core.config import load_config
from siglip_eval.core.errors import InputError
from siglip_train.study.config import StudyConfig
from siglip_train.study.summary import determine_gate
from tests.support.paths import REPOSITORY_ROOT

EXAMPLES = REPOSITORY_ROOT / "examples"
USUAL = {
    "base": "{model: tiny, scenes: 100}",
    "search": "{lr: [1e-3, 1e-2]}",
    "compare": "{objective: [softmax, sigmoid]}",
    "at": "{}",
    "more": "",
}
TEXT = "base: {base}\nsearch: {search}\nparts: [{{name: A, compare: {compare}, at: {at}}}]\n{more}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compare": "{seed: [1, 2]}"}, "'seed' cannot vary: all arms share it"),
        ({"compare": "{data: [a.csv, b.csv]}"}, "'data' cannot vary"),
        ({"at": "{steps: [10, 20]}"}, "'steps' cannot vary"),
        ({"search": "{batchsize: [8, 16]}"}, "Did you mean 'batch_size'"),
        ({"compare": "{objective: [sigmoid, hinge]}"}, "part 'A', loss.objective: .*'softmax'"),
        ({"compare": "{image: [train, thawed]}"}, "image: .*'frozen'"),
        ({"compare": "{negatives: [all, hardest]}"}, "negative_ratio"),
        ({"at": "{corrupt: {image: 40}}"}, "corrupt.image: .*less than or equal to 1"),
        ({"at": "{corrupt: {images: 0.4}}"}, "corrupt.images: unknown key. Did you mean 'image'"),
        ({"compare": "{objective: sigmoid}"}, "at least two arms"),
        ({"compare": "[sigmoid, softmax]"}, "give settings with their values"),
        ({"compare": "{lr: [1e-3, 1e-4]}"}, "'lr' is set by two"),
        ({"at": "{search: {lr: [1, 2, 3]}}"}, "the same budget"),
        ({"search": "{lr: []}"}, "empty"),
        ({"search": "{lr: &five [1, 2, 3, 4, 5], scale: *five, bias: *five}"}, "over 100"),
        ({"base": "{model: tiny, scenes: 100, patience: 2}"}, "unequal data"),
        ({"base": "absent.yaml"}, "absent.yaml is not a file"),
        ({"more": "seeds: 1"}, "seeds: .*greater than or equal to 3"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    (path := tmp_path / "study.yaml").write_text(TEXT.format(**USUAL | changes))
    with pytest.raises(InputError, match=message):
        load_config(path, StudyConfig)


def test_the_examples_load_and_cover_every_axis():
    bases = {"flickr.yaml", "scenes.yaml", "objectives.yaml"}
    paths = [
        candidate
        for candidate in (EXAMPLES / "studies").glob("*.yaml")
        if candidate.name not in bases
    ]
    parts = [
        part
        for path in (*paths, EXAMPLES / "study-tiny.yaml")
        for part in load_config(path, StudyConfig).parts
    ]
    varied = {key for part in parts for arm in part.compare + part.at for key in arm}
    assert varied >= {"objective", "batch_size", "pool_size", "bias", "scale", "duplicates"}
    assert varied >= {"negatives", "image", "text", "beta2", "corrupt"}


@pytest.mark.parametrize(
    ("built_in", "parameters", "pairs", "expected"),
    [
        (True, 3e8, 1e9, "tiny oracle"),
        (False, 3e8, 1e5, "real-data pilot"),
        (False, 1e7, 1e9, "real-data pilot"),
        (False, 3e8, 1e9, "target scale"),
    ],
)
def test_the_gate_follows_from_what_was_run(built_in, parameters, pairs, expected):
    assert (
        determine_gate(built_in, [{"parameters": {"parameters": parameters}, "pairs": pairs}])
        == expected
    )
