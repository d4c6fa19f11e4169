"""Merged cells and hidden rows of Excel workbooks."""

from openpyxl import Workbook


def write_workbook(path, rows, merged_ranges=(), hidden_rows=()):
    workbook = Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for row_number in hidden_rows:
        workbook.active.row_dimensions[row_number].hidden = True
    workbook.save(path)
    return path


def test_merged_value_is_copied_to_all_cells_of_its_range(preview_table, tmp_path):
    rows = [
        ["Title"],
        ["patient", "time", "image", "a", "b"],
        [],
        ["p", 0, "w", 1, 0],
        [None, 1, "x", None, 1],
        [],
        [None, 2, "y", None, None],
        [None, 3, "z", 0, None],
    ]
    merged_ranges = ["A1:E1", "A2:A3", "B2:B3", "A4:A8", "D4:D7", "D8:E8"]
    index = preview_table(
        write_workbook(tmp_path / "m.xlsx", rows, merged_ranges), label=["a", "b"]
    )
    assert index.patient_indices.tolist() == [0] * 4
    assert str(index.labels.tolist()) == "[[1.0, 0.0], [1.0, 1.0], [1.0, nan], [0.0, 0.0]]"


def test_hidden_rows_of_both_tables_are_read_and_counted(preview_table, tmp_path, capsys):
    images = [["patient", "time", "image"], *([name, 0, name] for name in "pqr")]
    labels = [["patient", "label"], ["p", 0], ["q", 1], ["r", 1]]
    index = preview_table(
        write_workbook(tmp_path / "m.xlsx", images, hidden_rows=[3, 4, 9]),
        labels=write_workbook(tmp_path / "l.xlsx", labels, hidden_rows=[2]),
    )
    assert sorted(index.labels[:, 0]) == [0, 1, 1]
    output = capsys.readouterr().out
    assert "m.xlsx, sheet Sheet has 2 hidden rows, starting at row 3" in output
    assert "l.xlsx, sheet Sheet has 1 hidden rows, starting at row 2" in output
