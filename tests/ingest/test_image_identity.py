"""Rows that have the same image, or a placeholder instead of an image name."""

import pytest

from trajdist.errors import TrajdistError

KNEES = {"side": "LR", "time": "00", "image": ["film.png"] * 2}


def test_one_image_with_different_labels_is_rejected(preview_columns):
    with pytest.raises(TrajdistError, match=r"(?s)one image has different labels.*row 2.*row 3"):
        preview_columns(KNEES | {"label": "03"}, series="side", task="ordinal", skip_bad=True)
    assert preview_columns(KNEES | {"label": "11"}, series="side").series_indices.tolist() == [0, 1]


@pytest.mark.parametrize("placeholder", ["/", "n/a", "no scan"])
def test_a_dry_run_does_not_report_placeholders_as_a_leak(preview_columns, placeholder):
    columns = {
        "patient": "abcde",
        "image": ["1.png", "2.png", *[placeholder] * 3],
        "label": "01011",
        "split": ["train", "train", "train", "val", "test"],
    }
    with pytest.raises(TrajdistError, match="this is a placeholder") as error:
        preview_columns(columns)
    assert "more than one split" not in str(error.value)
    assert len(preview_columns(columns, skip_bad=True).patient_indices) == 2


@pytest.mark.parametrize("name", ["1.png", "1.2.840.1"])
def test_a_dry_run_reports_a_shared_image_as_a_leak(preview_columns, name):
    columns = {"patient": "ab", "image": [name] * 2, "split": ["train", "test"]}
    with pytest.raises(TrajdistError, match="1 identical images are in more than one split"):
        preview_columns(columns, skip_bad=True)
