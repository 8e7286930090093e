import json
import unicodedata

import numpy as np
import pytest

from siglip_eval import InputError, run_pool
from siglip_eval.tasks.evaluation_task import open_evaluation_task
from tests.support.data_samples import write_sample_file, write_sample_images
from tests.support.pools import write_embedded_pool


def build_prompts(directory, labels, section="", files=None):
    rows = [{"image": f"i{number}", "label": label} for number, label in enumerate(labels)]
    images = {row["image"]: [1.0] for row in rows}
    pool = write_embedded_pool(
        directory, rows, images, {"x": [1.0]}, section and f"zero_shot:\n  {section}"
    )
    for name, content in (files or {}).items():
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    prompts = open_evaluation_task(pool).prompts
    return {label: prompts.texts[prompts.class_of_label[label]] for label in labels}


def test_accuracies_match_a_direct_computation(tmp_path):
    generator = np.random.default_rng(0)
    names = [f"class {letter}" for letter in "abcdefgh"]
    truth = np.repeat(np.arange(7), [30, 20, 10, 5, 3, 2, 1])
    # Lengths differ widely, so averaging before normalizing would give other class vectors.
    prompts = generator.normal(size=(8, 2, 6)) * [[1], [20]]
    classes = (prompts / np.linalg.norm(prompts, axis=2, keepdims=True)).mean(1)
    classes /= np.linalg.norm(classes, axis=1, keepdims=True)
    images = classes[truth] + 0.7 * generator.normal(size=(len(truth), 6))
    texts = {
        f"{w} {name}": prompts[c, t]
        for c, name in enumerate(names)
        for t, w in enumerate(["a", "the"])
    }
    pool = write_embedded_pool(
        tmp_path,
        [{"image": f"i{n}", "label": names[entry]} for n, entry in enumerate(truth)],
        {f"i{n}": entry for n, entry in enumerate(images)},
        texts,
        f"zero_shot:\n  templates: ['a {{c}}', 'the {{}}']\n  classes: {names}\n",
    )
    run = run_pool(pool, out=tmp_path / "out")
    result, order = run.result["zero_shot"], np.argsort(-images @ classes.T)
    right = order[:, 0] == truth
    assert result["top1"]["value"] == pytest.approx(right.mean())
    assert result["top5"]["value"] == pytest.approx((order[:, :5] == truth[:, None]).any(1).mean())
    class_mean = np.mean([right[truth == entry].mean() for entry in range(7)])
    assert result["class_mean_recall"]["value"] == pytest.approx(class_mean)
    assert sum(entry["images"] for entry in result["confusions"]) == (~right).sum()
    for entry in result["confusions"]:
        assert (
            entry["images"]
            == ((truth == entry["true"]) & (order[:, 0] == entry["predicted"])).sum()
        )
    assert "Confusion matrix" in run.report.read_text()


def test_labels_alone_are_classified_with_a_default_prompt(tmp_path):
    actual = build_prompts(tmp_path, ["parking_lot", "river"])
    assert actual["parking_lot"] == ["a photo of a parking lot."]


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["0", "10", "2"], [f"n{i}" for i in range(11)], ["n0", "n10", "n2"]),
        (["n02", "n01"], ["tench", "goldfish"], ["goldfish", "tench"]),
        (["Dog", "sea_lion"], ["sea lion", "bird", "dog"], ["dog", "sea lion"]),
        (["007", "8"], {"8": "eight", "007": "agent"}, ["agent", "eight"]),
        (["0", "1"], {"pets": ["cat", "dog"]}, ["cat", "dog"]),
    ],
)
def test_class_names_are_matched_to_labels(tmp_path, labels, classes, expected):
    actual = build_prompts(
        tmp_path, labels, "templates: name\n  classes: c.json", {"c.json": classes}
    )
    assert [texts[0] for texts in actual.values()] == expected


def test_clip_benchmarks_files_load(tmp_path):
    files = {
        "names.json": {"cars": ["van", "bus"], "pets": ["cat", "dog"]},
        "templates.json": {"cars": ["a fast {c}"], "pets": ["a pet {c}", "my {c}"]},
        "own.json": {"pets": {"cat": ["it purrs"], "dog": ["it barks", "it digs"]}},
        "lines.txt": "\ufeffa {c}\r\n\r\nthe {c}\r\n",
    }
    for templates, expected in [
        ("templates.json", ["a pet dog", "my dog"]),
        ("own.json", ["it barks", "it digs"]),
        ("lines.txt", ["a dog", "the dog"]),
    ]:
        section = f"templates: {templates}\n  classes: names.json\n  dataset: pets"
        assert build_prompts(tmp_path, ["0", "1"], section, files)["1"] == expected
    with pytest.raises(InputError, match=r"several data sets.*cars, pets"):
        build_prompts(tmp_path, ["0", "1"], "classes: names.json")


@pytest.mark.parametrize(
    ("labels", "section", "message"),
    [
        (["0", "1"], "", "codes"),
        (["n01440764", "n01443537"], "", "codes"),
        (["0", "1"], "classes: [Class_Name, cat, dog]", "looks like a heading"),
        (["1", "2"], "classes: [cat, dog]", "cannot be matched"),
        (["cat", "dogg"], "classes: [dog, cat]", "cannot be matched"),
        (["cat", "dog"], "classes: [cat, dog, Dog]", "List each class once"),
        (["cat", "dog"], "templates: ['a photo']", "has no {c}"),
        (["cat", "dog"], "templates: foto", "Did you mean 'photo'"),
        (["cat", "cat"], "", "only the class"),
    ],
)
def test_prompts_that_would_mislead_are_rejected(tmp_path, labels, section, message):
    with pytest.raises(InputError, match=message):
        build_prompts(tmp_path, labels, section)


def test_a_file_may_give_each_class_its_own_prompts(tmp_path):
    class_prompts = {"cat": ["it purrs"], "dog": ["it barks", "it digs"]}
    assert (
        build_prompts(
            tmp_path, list(class_prompts), "templates: .\\own.json", {"own.json": class_prompts}
        )
        == class_prompts
    )


def test_directory_names_with_combining_accents_match_their_classes(tmp_path):
    names = ["été", "café"]
    for name in names:
        write_sample_images(tmp_path / "images" / unicodedata.normalize("NFD", name), ["1.png"])
    text = f"data: {{images: images}}\nzero_shot: {{templates: name, classes: {names}}}"
    prompts = open_evaluation_task(write_sample_file(tmp_path / "pool.yaml", text)).prompts
    actual = {label[0]: prompts.names[number] for label, number in prompts.class_of_label.items()}
    assert actual == {"c": "café", "e": "été"}


def test_edited_templates_do_not_replace_the_earlier_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"image": name, "label": name} for name in ("cat", "dog")]
    images = {"cat": [1, 0], "dog": [0, 1]}
    texts = {f"{word} {name}": entry for word in ("a", "the") for name, entry in images.items()}
    pool = write_embedded_pool(tmp_path, rows, images, texts, "zero_shot: {templates: t.txt}")
    for template in ("a {c}", "the {c}"):
        write_sample_file(tmp_path / "t.txt", template)
        run_pool(pool)
    assert len(list((tmp_path / "runs").iterdir())) == 2
