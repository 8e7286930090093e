"""The default build of the released models, fitted on flickr4k dev and judged on coco500."""

import shutil

import pytest

from siglip_eval import build_package, check_parity
from tests.support import pack_faults

pytestmark = pytest.mark.verify
RECALLS = {"google/siglip-base-patch16-224": 70.82, "google/siglip2-base-patch16-224": 75.42}


@pytest.fixture(scope="module")
def pools(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pools")
    for name, annotations, split in (
        ("flickr4k", "Flickr8k.token.txt", "dev"),
        ("coco500", "captions.json", "null"),
    ):
        (directory / f"{name}.yaml").write_text(
            f"data:\n  annotations: {real_data / name / annotations}\n"
            f"  images: {real_data / name / 'images'}\n  split: {split}\n"
        )
    return directory / "flickr4k.yaml", directory / "coco500.yaml"


@pytest.fixture(scope="module", params=RECALLS)
def built(request, pools, tmp_path_factory):
    return build_package(
        request.param, pools[1], tmp_path_factory.mktemp("built") / "package", calibration=pools[0]
    )


def test_int8_is_accurate_and_small(built):
    exact, int8 = built.results["variants"].values()
    assert min(exact["parity"]["lowest_cosine"].values()) >= 0.99999
    recall = 100 * exact["scores"]["text_to_image"]["recall@1"]["value"]
    assert recall == pytest.approx(RECALLS[built.results["model"]["name"]], abs=0.05)
    assert int8["verdict"] == "pass" and int8["bytes"] <= 0.3 * exact["bytes"]
    for cosine in int8["gate"]["cosine"].values():
        assert cosine["mean"] >= 0.995 and cosine["worst"] >= 0.98


@pytest.mark.parametrize(("tower", "fault", "stage"), pack_faults.GRAPH_FAULTS)
def test_a_planted_fault_is_located_in_a_real_model(tower, fault, stage, built, pools, tmp_path):
    package = shutil.copytree(built.folder, tmp_path / "package")
    pack_faults.change_graph(package, tower, fault)
    report = check_parity(package, pools[1], variant="float32", images=2, out=tmp_path / "out")
    shutil.rmtree(package)
    assert report.variants[0].to_dict()["first_divergence"] == stage
