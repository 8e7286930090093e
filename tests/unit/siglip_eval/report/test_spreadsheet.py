import csv

import pytest

from siglip_eval.report.spreadsheet import write_csv


def read_cells(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", "\tx", "  =1", "＝1"])
def test_text_cannot_start_a_formula(tmp_path, text):
    write_csv(tmp_path / "t.csv", [text], [[text]])
    assert read_cells(tmp_path / "t.csv") == [[f"'{text}"], [f"'{text}"]]


def test_no_formula_appears_where_semicolons_separate(tmp_path):
    write_csv(tmp_path / "t.csv", ["id", "caption"], [[1, "a dog;=1+1"]])
    assert read_cells(tmp_path / "t.csv", ";")[1] == ["1,a dog", "'=1+1"]


def test_numbers_and_plain_text_are_unchanged(tmp_path):
    write_csv(tmp_path / "t.csv", "abcde", [[-0.5, "007", 'a "b", c\nd', "é-1", None]])
    assert read_cells(tmp_path / "t.csv")[1] == ["-0.5", "007", 'a "b", c\nd', "é-1", ""]


def test_a_failure_leaves_the_old_file(tmp_path):
    write_csv(tmp_path / "t.csv", ["a"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "t.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert read_cells(tmp_path / "t.csv") == [["a"], ["1"]]
