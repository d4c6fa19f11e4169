"""A model is used only with the depth mapping and the label that it was trained with."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from openpyxl import Workbook
from PIL import Image

import trajdist
from tests.dicom import write_dicom
from tests.support import (
    STORED_DIRECTORY,
    build_smoke_config,
    invoke_cli,
    pack_rows,
    train_in_process,
    write_manifest,
)
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_weights
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import TargetSpec
from trajdist.errors import TrajdistError
from trajdist.evaluation.preflight import open_evaluation_cohort
from trajdist.imaging.images import read_image
from trajdist.inference.model_card import render_model_card
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import open_checked_training_data, open_training_data

pytestmark = pytest.mark.usefixtures("use_threads")

IMAGE_SIZE = Cohort(STORED_DIRECTORY / "cohort").header.size
OVERRIDES = {"data.image_size": 32, "train.steps": 1}
ROWS = [(number, 0, ["survived", "died"][number % 2]) for number in range(4)]


def pack_cohort(directory, seed, *options, is_16_bit=True, column="ICU_Outcome"):
    """Pack four patients. With `is_16_bit`, pixels reach 1,100, where the mappings differ most."""
    rows = [(f"{seed}-{patient}", *cells) for patient, *cells in ROWS]
    manifest = write_manifest(directory, rows, ("patient", "time", column), IMAGE_SIZE, seed)
    for path in directory.glob("*.png") if is_16_bit else ():
        Image.fromarray((np.asarray(Image.open(path)) * (1100 / 255)).astype(np.uint16)).save(path)
    labels = ["--label", column, "--positive", "died", "--val", 0, "--test", 0]
    invoke_cli(
        "pack", manifest, "--out", directory / "cohort", "--size", IMAGE_SIZE, *labels, *options
    )
    return Cohort(directory / "cohort")


def open_train_split(run, cohort):
    return open_evaluation_cohort(
        RunDirectory(run), run / "model.safetensors", "train", cohort.location
    )


def build_mixture_config(main_cohort, extra_cohort):
    entry = json.dumps([{"path": extra_cohort.location, "share": 0.5}])
    return build_smoke_config(main_cohort, overrides=OVERRIDES | {"data.extra": entry})


def build_model_from_run(run, cohort):
    config = build_smoke_config(cohort, overrides=OVERRIDES | {"init.snapshot": run})
    return build_initial_model(config, open_training_data(config))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("compatibility")


@pytest.fixture(scope="module")
def training_cohort(directory):
    return pack_cohort(directory / "training", 1, "--depth-mapping", "bit_depth")


@pytest.fixture(scope="module")
def run(training_cohort, directory):
    return train_in_process(build_smoke_config(training_cohort, directory / "run", OVERRIDES))


def test_predict_and_evaluate_use_the_models_mapping_and_name_its_label(run, directory, tmp_path):
    output = invoke_cli("evaluate", run, "--split", "train")
    for _ in range(2):  # the second call must recognize the first one's table
        invoke_cli(
            "predict", run, directory / "training/manifest.csv", "--out", tmp_path / "out.csv"
        )
    predicted, evaluated = (
        pd.read_csv(path, index_col="image").sort_index()
        for path in (tmp_path / "out.csv", run / "eval/train/predictions.csv")
    )
    np.testing.assert_allclose(predicted["probability"], evaluated["probability"], atol=1e-6)

    expected = {"label_name": "icu outcome", "positive_class": "died"}
    for table in (predicted, evaluated):
        assert table.iloc[:, -2:].drop_duplicates().to_dict("records") == [expected]
    assert expected.items() <= json.loads((run / "eval/train/metrics.json").read_text()).items()
    card = render_model_card(run / "model.safetensors", "model.onnx", 0)
    for text in (output, card):
        assert "label is 'icu outcome'" in text and "positive class is 'died'" in text
    assert "depth mapping `bit_depth`" in card
    assert "omitted, because they describe fewer than 5 patients" in card


def test_a_version_1_model_keeps_the_bit_depth_mapping(training_cohort, directory):
    path = directory / "training/scan0000.png"
    expected = read_image(path, IMAGE_SIZE, "bit_depth")
    assert not np.array_equal(expected, read_image(path, IMAGE_SIZE, "value_range"))
    predictor = trajdist.load(STORED_DIRECTORY / "run")
    assert (predictor.prepare([path, Image.open(path)]) == expected).all()


def test_16_bit_images_with_another_mapping_are_rejected(run, training_cohort, tmp_path):
    other_cohort = pack_cohort(tmp_path, 2)
    assert (other_cohort.header.depth_mapping, other_cohort.header.depends_on_mapping) == (
        "value_range",
        True,
    )
    message = "Pack it with --depth-mapping bit_depth"
    with pytest.raises(TrajdistError, match=message):
        open_train_split(run, other_cohort)
    with pytest.raises(TrajdistError, match=message):
        open_checked_training_data(build_mixture_config(training_cohort, other_cohort))
    with pytest.raises(TrajdistError, match=message):
        build_model_from_run(run, other_cohort)


def test_8_bit_cohort_is_compatible_with_any_mapping(run, training_cohort, tmp_path):
    other_cohort = pack_cohort(tmp_path, 2, is_16_bit=False)
    assert open_train_split(run, other_cohort)[1].location == other_cohort.location
    assert build_model_from_run(run, other_cohort).spec.depth_mapping == "bit_depth"
    config = build_mixture_config(other_cohort, training_cohort)
    model = build_initial_model(config, open_checked_training_data(config))
    assert model.spec.depth_mapping == "bit_depth"


def test_another_label_is_rejected_until_it_is_renamed(run, training_cohort, tmp_path):
    other_cohort = pack_cohort(tmp_path / "other", 2, is_16_bit=False, column="Glaucoma")
    message = "has the label 'glaucoma'.*--label-name 'icu outcome'"
    with pytest.raises(TrajdistError, match=message):
        open_train_split(run, other_cohort)
    with pytest.raises(TrajdistError, match=message):
        open_checked_training_data(build_mixture_config(training_cohort, other_cohort))

    options = ["--label-name", "ICU outcome"]
    renamed = pack_cohort(tmp_path / "renamed", 2, *options, is_16_bit=False, column="Glaucoma")
    assert open_train_split(run, renamed)[1].label_name == "icu outcome"
    head = read_weights(run / "model.safetensors", "snapshot.head.")
    for cohort, is_reused in [(other_cohort, False), (renamed, True)]:
        actual = build_model_from_run(run, cohort).snapshot.head.state_dict()
        assert all(torch.equal(actual[name], head[name]) for name in head) == is_reused


def test_a_version_1_model_accepts_any_label_name(tmp_path):
    run = shutil.copytree(STORED_DIRECTORY / "run", tmp_path / "run")
    rows = [("a", 0, 0), ("b", 0, 1)]
    cohort = pack_rows(tmp_path, rows, ("patient", "time", "mass"), IMAGE_SIZE, 7, label=["mass"])
    model_info, _, _ = open_train_split(run, cohort)
    assert (model_info.spec.predicted_name, cohort.label_name) == (None, "mass")


def test_finding_names_match_regardless_of_underscores():
    stored = TargetSpec("binary", ["0", "1"], "pleural_thickening")
    assert stored.is_compatible_with(stored._replace(finding="pleural thickening"))


def test_predict_rejects_a_volume(run, tmp_path):
    pixels = np.arange(64, dtype=np.uint16).reshape(8, 8)
    for index in range(3):
        write_dicom(tmp_path / f"{index}.dcm", pixels, SeriesInstanceUID="1.2", SliceLocation=index)
    with pytest.raises(TrajdistError, match="slice of a volume"):
        invoke_cli("predict", run, tmp_path)


def test_predict_counts_hidden_files(run, directory, tmp_path):
    for name in ("scan.png", ".first.png", ".second.png"):
        shutil.copy(directory / "training/scan0000.png", tmp_path / name)
    assert "skipped 2 hidden files" in invoke_cli("predict", run, tmp_path)


def test_predict_reports_hidden_workbook_rows(run, directory, tmp_path):
    workbook = Workbook()
    for cell in ("image", "scan0000.png", "scan0001.png"):
        workbook.active.append([cell])
    workbook.active.row_dimensions[3].hidden = True
    workbook.save(tmp_path / "list.xlsx")
    arguments = ["--images", directory / "training", "--out", tmp_path / "out.csv"]
    assert "hidden" in invoke_cli("predict", run, tmp_path / "list.xlsx", *arguments)
    assert pd.read_csv(tmp_path / "out.csv")["image"].tolist() == ["scan0000.png", "scan0001.png"]
