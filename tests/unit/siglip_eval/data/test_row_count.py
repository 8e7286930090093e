import pyarrow
import pyarrow.parquet
import pytest

from siglip_eval import InputError
from siglip_eval.data import entries
from siglip_eval.data.row_count import check_row_count
from siglip_eval.data.source import DataSource

ROWS = {
    "a.csv": 'a.png,"One\nrow, of ""three""\nlines"\n,\n\n',
    "a.jsonl": '{"image": "a.png", "caption": "A 5\\" disk"}\n\n',
    "a.parquet": {"image": "a.png", "caption": "A"},
}


@pytest.mark.parametrize("name", ROWS)
def test_row_limit_counts_records_and_skips_subsets(name, tmp_path, monkeypatch):
    def write_source(row_count, **options):
        path, row = tmp_path / name, ROWS[name]
        if isinstance(row, dict):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * row_count), path)
        else:
            path.write_text("A title\nimage,caption\n" * name.endswith("csv") + row * row_count)
        return DataSource(annotations=path, **options)

    monkeypatch.setattr(entries, "MAX_ROWS", 100)
    check_row_count(write_source(100))
    check_row_count(write_source(101, split="test"))
    with pytest.raises(InputError, match="at most 100 rows"):
        check_row_count(write_source(101))
