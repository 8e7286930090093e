"""No command replaces a file that it did not write."""

import pytest

from tests.support.pools import write_embedded_pool


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run pool.yaml", "report.html"),
        ("run pool.yaml", "ranks.parquet"),
        ("compare scored scored", "comparison.html"),
        ("suite suite.yaml", "leaderboard.md"),
        ("suite suite.yaml", "leaderboard.csv"),
        ("calibrate pool.yaml --test pool.yaml", "calibration.html"),
    ],
)
def test_a_users_file_of_the_same_name_stays(
    command, name, siglip_eval_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_embedded_pool(tmp_path, [{"image": "a", "caption": "x"}], {"a": [1]}, {"x": [1]})
    (tmp_path / "suite.yaml").write_text("models: vectors.npz\npools: pool.yaml")
    siglip_eval_command("run", "pool.yaml", "--out", "scored")
    (tmp_path / name).write_text("mine")
    rejected = siglip_eval_command(*command.split(), "--out", ".")
    assert (rejected.status, f"holds a {name}" in rejected.err) == (2, True)
    assert (tmp_path / name).read_text() == "mine"
