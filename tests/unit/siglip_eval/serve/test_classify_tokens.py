"""POST /classify rejects labels that the model cannot read, and counts truncated prompts."""

import pytest

from tests.support.labelled_pools import LONG_TEXT
from tests.support.serve_helpers import post_json, read_as_base64, read_metric_value


@pytest.mark.parametrize(
    ("labels", "template", "expected"),
    [
        (["C#", "star", "C++"], "photo", "'C#', 'C++'"),
        (["Red car", "red car"], "photo", "'Red car', 'red car'"),
        (["star", "???"], "photo", "'???'"),
        (["star", "car"], LONG_TEXT + " {c}", "'car' in"),
    ],
)
def test_unreadable_labels_are_rejected_before_embedding(
    client, gallery, labels, template, expected
):
    image_metric = 'siglip_batch_inputs_sum{kind="image"}'
    image_count = read_metric_value(client, image_metric)
    body = {"images": [read_as_base64(gallery.paths[0])], "labels": labels, "templates": [template]}
    response = client.post("/classify", json=body)
    assert response.status_code == 400 and expected in response.json()["error"]["message"]
    assert read_metric_value(client, image_metric) == image_count


def test_other_truncated_prompts_are_counted(client, gallery):
    body = {"images": [read_as_base64(gallery.paths[0])], "labels": ["star", "car"]}
    assert post_json(client, "/classify", **body)["truncated_prompts"] == 0
    # The second request finds its prompt vectors in the service's cache.
    for _ in range(2):
        response = post_json(client, "/classify", templates=["photo", "{c} " + LONG_TEXT], **body)
        assert response["truncated_prompts"] == 2
