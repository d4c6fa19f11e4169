"""`evaluate`, `predict` and `trajdist.load` agree."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageSequence
from sklearn.metrics import roc_auc_score

import trajdist
from tests.dicom import write_dicom
from tests.support import (
    build_image_table,
    build_smoke_config,
    invoke_cli,
    pack_rows,
    train_in_process,
)
from trajdist.errors import TrajdistError
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort

pytestmark = pytest.mark.slow

LABEL_COLUMNS = ["label_name", "positive_class"]


@pytest.fixture(scope="module")
def evaluation_table(finished_run):
    invoke_cli("evaluate", finished_run, "--split", "train")
    return pd.read_csv(finished_run / "eval/train/predictions.csv")


def test_evaluation_scores_every_image_once(evaluation_table, finished_run, cohort, manifest):
    source = pd.read_csv(manifest)
    source = source[source["patient"].isin(evaluation_table["patient"])]
    assert list(evaluation_table) == [
        "patient",
        "time",
        "image",
        "label",
        "probability",
        *LABEL_COLUMNS,
    ]
    assert evaluation_table["patient"].nunique() == len(cohort.get_split_patients("train"))
    actual = evaluation_table.drop(columns=["probability", *LABEL_COLUMNS]).sort_values("image")
    assert actual.to_numpy().tolist() == source.to_numpy().tolist()

    metrics = json.loads((finished_run / "eval/train/metrics.json").read_text())
    first = evaluation_table.sort_values("time").drop_duplicates("patient")
    for name, table in {"all": evaluation_table, "first": first}.items():
        auroc = roc_auc_score(table["label"], table["probability"])
        assert metrics[name]["auroc"] == pytest.approx(auroc)
    assert (
        metrics["trajectory"]["labelled"] == (evaluation_table["patient"].value_counts() > 1).sum()
    )


def test_predict_matches_evaluate(evaluation_table, finished_run, manifest, tmp_path):
    assert evaluation_table["probability"].std() > 1e-3
    invoke_cli("predict", finished_run, manifest, "--out", tmp_path / "manifest.csv")
    from_manifest = pd.read_csv(tmp_path / "manifest.csv", index_col="image")["probability"]
    np.testing.assert_allclose(
        from_manifest[evaluation_table["image"]], evaluation_table["probability"], atol=1e-6
    )

    image_path = manifest.parent / from_manifest.index[3]
    invoke_cli(
        "predict",
        finished_run,
        manifest.parent / "images",
        image_path,
        "--out",
        tmp_path / "directory.csv",
    )
    actual = pd.read_csv(tmp_path / "directory.csv")
    assert list(actual) == ["image", "probability", *LABEL_COLUMNS]
    np.testing.assert_allclose(
        actual["probability"], [*from_manifest, from_manifest.iloc[3]], atol=1e-6
    )


def test_load_needs_only_the_weights_file(evaluation_table, finished_run, manifest, tmp_path):
    path, expected = (
        manifest.parent / evaluation_table["image"][0],
        evaluation_table["probability"][0],
    )
    weights_path = shutil.copy(finished_run / "best.safetensors", tmp_path)
    for predictor in (trajdist.load(str(finished_run)), trajdist.load(weights_path)):
        for image in (path, str(path), Image.open(path).convert("RGB")):
            assert predictor(image) == pytest.approx(expected, abs=1e-6)


def test_each_frame_of_a_reused_image_is_scored(evaluation_table, finished_run, manifest, tmp_path):
    first, *remaining = (
        Image.open(manifest.parent / name) for name in evaluation_table["image"][:4]
    )
    first.save(frames := tmp_path / "frames.tif", save_all=True, append_images=remaining)
    predictor = trajdist.load(finished_run)
    actual = predictor.probabilities(ImageSequence.Iterator(Image.open(frames)))[:, -1]
    assert actual == pytest.approx(evaluation_table["probability"][:4].tolist(), abs=1e-6)
    with pytest.raises(TrajdistError, match="give a list of images"):
        predictor.probabilities(str(frames))


def test_multiclass_with_color_images_series_and_kept_columns(tmp_path):
    rows = [
        (f"p{patient}", side, day, grade, "fm"[patient % 2])
        for patient, grade in enumerate(["mild", "none", "severe"])
        for side in "LR"
        for day in range(2)
    ]
    columns = ("patient", "side", "time", "label", "sex")
    pack_rows(tmp_path, rows, columns, series="side")
    Image.new("RGB", (40, 20), "teal").save(tmp_path / "source/scan0000.png")
    pack_options = PackOptions(series="side", keep=("sex",), val=0, test=0)
    cohort = pack_cohort(
        tmp_path / "source/manifest.csv", tmp_path / "colour", pack_options, image_size=64
    )
    run = train_in_process(build_smoke_config(cohort, tmp_path / "run", {"train.steps": 2}))

    invoke_cli("evaluate", run, "--split", "train")

    table = pd.read_csv(run / "eval/train/predictions.csv").sort_values("image")
    metadata = table[["patient", "series", "time", "label", "sex"]]
    assert list(metadata.itertuples(index=False, name=None)) == rows
    predictor = trajdist.load(run)
    for row in table[:2].itertuples():
        probabilities = predictor(tmp_path / "source" / row.image)
        assert probabilities["severe"] == pytest.approx(row.probability_severe, abs=1e-6)
        assert max(probabilities, key=probabilities.get) == row.prediction
    with pytest.raises(TrajdistError, match="no test split"):
        invoke_cli("evaluate", run)
    with pytest.raises(TrajdistError, match="no validation has chosen any"):
        trajdist.load(run, weights="best")


def test_evaluate_rejects_training_and_validation_images(finished_run, cohort, manifest, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))
    resplit_cohort = pack_cohort(manifest, tmp_path / "other", PackOptions(seed=1), image_size=72)
    was_trained_on = build_image_table(cohort)["split"] == "train"
    is_leaked = was_trained_on & (build_image_table(resplit_cohort)["split"] == "test")
    with pytest.raises(TrajdistError, match=f"was trained on {is_leaked.sum()} of the"):
        invoke_cli("evaluate", run, "--data", resplit_cohort.location)
    rows = build_image_table(cohort).query("split == 'val'").assign(split="test")
    rows[["patient", "time", "label", "split"]].to_csv(tmp_path / "val.csv")
    validation_cohort = pack_cohort(
        tmp_path / "val.csv", tmp_path / "val", PackOptions(images=manifest.parent), image_size=72
    )
    with pytest.raises(TrajdistError, match=f"selected by their score on {len(rows)} images"):
        invoke_cli("evaluate", run, "--data", validation_cohort.location)
    (run / "config.yaml").write_text(f"data: {{path: {resplit_cohort.location}}}")
    with pytest.raises(TrajdistError, match="has changed since training"):
        invoke_cli("evaluate", run)

    external_cohort = pack_rows(tmp_path, [("a", 0, "no"), ("b", 0, "yes")], size=72)
    invoke_cli("evaluate", run, "--data", external_cohort.location, "--split", "train")
    assert [path.name for path in (run / "eval").iterdir()] == ["cohort-train"]
    (run / "seen.npz").unlink()
    with pytest.raises(TrajdistError, match="trained on are unknown"):
        invoke_cli("evaluate", run, "--data", external_cohort.location, "--split", "train")


def test_held_out_fold_replaces_the_validation_split(cohort, tmp_path):
    run = train_in_process(build_smoke_config(cohort, tmp_path, {"train.steps": 1, "data.fold": 2}))
    images, scored_images = build_image_table(cohort), {}
    for split in ("train", "val", "test"):
        invoke_cli("evaluate", run, "--split", split)
        scored_images[split] = set(pd.read_csv(run / f"eval/{split}/predictions.csv")["image"])
    assert scored_images["val"] == set(images.index[images["fold"] == 2])
    assert scored_images["test"] == set(images.index[images["split"] == "test"])
    assert (
        scored_images["train"] == set(images.index) - scored_images["val"] - scored_images["test"]
    )
    assert json.loads((run / "eval/test/metrics.json").read_text())["shows"] == "association"


def test_multilabel_predictions_match_evaluate(mixture_overrides, cohort, tmp_path):
    run = train_in_process(
        build_smoke_config(cohort, tmp_path, mixture_overrides | {"train.steps": 2})
    )
    invoke_cli("evaluate", run, "--split", "train")
    table = pd.read_csv(run / "eval/train/predictions.csv").set_index("image")
    assert list(table)[2:] == ["label_a", "label_b", "probability_a", "probability_b"]
    assert table.loc["scan0001.png", ["label_a", "label_b"]].tolist() == [1, 1]
    image_path = Path(mixture_overrides["data.path"]).parent / "source/scan0001.png"
    actual = list(trajdist.load(run)(image_path).values())
    assert actual == pytest.approx(table.loc["scan0001.png"].tolist()[-2:], abs=1e-6)
    labelled = table.dropna()
    auroc = roc_auc_score(
        labelled[["label_a", "label_b"]], labelled[["probability_a", "probability_b"]]
    )
    metrics = json.loads((run / "eval/train/metrics.json").read_text())
    assert metrics["all"]["auroc"] == pytest.approx(auroc)


def test_predict_reads_dicom_and_workbooks_as_pack_does(finished_run, manifest, tmp_path):
    png_path = next((manifest.parent / "images").iterdir())
    write_dicom(tmp_path / "scans/1.2.3", np.asarray(Image.open(png_path)))
    pd.DataFrame({"Image": ["1.2.3"]}).to_excel(tmp_path / "list.xlsx", index=False)
    input_paths = [png_path, tmp_path / "scans", tmp_path / "list.xlsx"]
    invoke_cli("predict", finished_run, *input_paths, "--out", tmp_path / "out.csv")
    first, *others = pd.read_csv(tmp_path / "out.csv")["probability"]
    assert others == pytest.approx([first, first], abs=1e-6)


def test_invalid_arguments_raise_specific_errors(
    finished_run, edge_case_cohort, manifest, tmp_path
):
    (tmp_path / "corrupt.png").write_text("text")
    output_option = ["--out", tmp_path / "out.csv"]
    for arguments, message in [
        (
            ["predict", finished_run, tmp_path / "corrupt.png", *output_option],
            "corrupt.png is not a supported PNG",
        ),
        (
            ["predict", finished_run, tmp_path / "absent.png", *output_option],
            "no image or directory",
        ),
        (["predict", finished_run, manifest, "--out", manifest], "one of the inputs"),
        (["predict", finished_run, manifest, "--out", tmp_path / "corrupt.png"], "a .csv file"),
        (["predict", tmp_path / "absent", manifest, *output_option], "no run directory"),
        (["predict", tmp_path / "corrupt.png", manifest, *output_option], "not a trajdist model"),
        (["evaluate", tmp_path], "not a run directory"),
        (["evaluate", finished_run, "--data", edge_case_cohort.location], "its task is"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            invoke_cli(*arguments)
    assert not (tmp_path / "out.csv").exists()
