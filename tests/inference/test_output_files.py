"""Commands replace only their own outputs, and keep patient data private."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import trajdist
from tests.support import STORED_DIRECTORY, invoke_cli, read_files
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.inference import export
from trajdist.inference.model_card import render_model_card
from trajdist.inference.model_card_notes import merge_notes

IMAGE_PATH = "early-warning/images/00000-0.png"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Work in a copy of the stored samples, with the default umask."""
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "copy"))
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return Path(path).stat().st_mode & 0o777


@pytest.mark.parametrize(
    "contents",
    [b"patient,time,image,label\na,0,a.png,1\n", b"image,probability,checked\n", b"\xff\xfe\x00"],
)
def test_predict_replaces_an_unrelated_table_only_with_overwrite(contents):
    Path("table.csv").write_bytes(contents)
    with pytest.raises(TrajdistError, match=r"table\.csv exists.*--overwrite"):
        invoke_cli("predict", "run", IMAGE_PATH, "--out", "table.csv")
    assert Path("table.csv").read_bytes() == contents
    invoke_cli("predict", "run", IMAGE_PATH, "--out", "table.csv", "--overwrite")
    invoke_cli("predict", "run", IMAGE_PATH, IMAGE_PATH, "--out", "table.csv")
    assert pd.read_csv("table.csv")["image"].tolist() == [IMAGE_PATH, IMAGE_PATH]
    assert get_mode("table.csv") == 0o600
    with pytest.raises(TrajdistError, match="one of the inputs"):
        invoke_cli(
            "predict", "run", "table.csv", "--images", ".", "--out", "table.csv", "--overwrite"
        )


def test_predict_replaces_its_own_early_warning_table():
    arguments = ["early-warning/run", "early-warning/histories.csv"]
    invoke_cli("predict", *arguments, "--out", "early-warning/risks.csv")
    assert get_mode("early-warning/risks.csv") == 0o600


def test_heat_maps_are_private_and_replace_only_heat_maps():
    for _ in range(2):
        invoke_cli("predict", "run", IMAGE_PATH, "--heat-maps", "maps", "--out", "table.csv")
    (heat_map,) = Path("maps").iterdir()
    assert (get_mode("maps"), get_mode(heat_map)) == (0o700, 0o600)
    shutil.copy(IMAGE_PATH, heat_map)
    with pytest.raises(TrajdistError, match="--overwrite"):
        invoke_cli("predict", "run", IMAGE_PATH, "--heat-maps", "maps")
    with pytest.raises(TrajdistError, match="contains input images"):
        invoke_cli("predict", "run", "maps", "--heat-maps", "maps", "--overwrite")
    assert heat_map.read_bytes() == Path(IMAGE_PATH).read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        "predictions.csv",
        "predictions-first.csv",
        "embeddings.csv",
        "outputs.npz",
        "metrics.json",
        "report.html",
        "images.html",
    ],
)
def test_evaluate_refuses_an_unrelated_file_before_writing_anything(name):
    Path("results").mkdir()
    Path("results", name).write_text("user content")
    with pytest.raises(TrajdistError, match=f"{name} exists.*--overwrite"):
        invoke_cli("evaluate", "run", "--out", "results", "--report")
    assert read_files("results") == {name: b"user content"}


@pytest.mark.slow
def test_evaluate_removes_only_its_own_stale_pages():
    invoke_cli("evaluate", "run", "--out", "results", "--report")
    assert {path.name: get_mode(path) for path in Path("results").iterdir()} == {
        "predictions.csv": 0o600,
        "predictions-first.csv": 0o600,
        "predictions-trajectory.csv": 0o600,
        "embeddings.csv": 0o600,
        "outputs.npz": 0o600,
        "images.html": 0o600,
        "report-files": 0o755,
        "metrics.json": 0o644,
        "report.html": 0o644,
    }
    Path("results/report.html").write_text("user content")
    Path("results/metrics.json").write_text("[]")
    invoke_cli("evaluate", "run", "--out", "results", "--overwrite")
    assert Path("results/report.html").read_text() == "user content"
    assert not Path("results/images.html").exists()
    assert json.loads(Path("results/metrics.json").read_text())["split"] == "test"


@pytest.mark.slow
def test_default_directories_distinguish_weights_and_cohorts():
    for site in "ab":
        header_path = Path(shutil.copytree("cohort", f"{site}/cohort"), "index.json")
        header_path.write_text(json.dumps(json.loads(header_path.read_text()) | {"content": site}))
    invoke_cli("evaluate", "run")
    invoke_cli("evaluate", "run", "--weights", "last")
    for location in ["a/cohort", "b/cohort"] * 2:
        invoke_cli("evaluate", "run", "--data", location)
    results = {
        path.parent.name: json.loads(path.read_text())
        for path in Path("run/eval").glob("*/metrics.json")
    }
    sources = {
        name: (Path(result["cohort"]).parent.name, result["weights"])
        for name, result in results.items()
    }
    assert sources == {
        "test": ("copy", "best.safetensors"),
        "test-last": ("copy", "model.safetensors"),
        "cohort-test": ("a", "best.safetensors"),
        f"cohort-{Cohort('b/cohort').fingerprint[:8]}-test": ("b", "best.safetensors"),
    }


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.md"])
def test_export_refuses_an_unrelated_file(name):
    Path("release").mkdir()
    Path("release", name).write_text("user content")
    with pytest.raises(TrajdistError, match=f"{name} exists.*--overwrite"):
        invoke_cli("export", "run", "--out", "release/model.onnx")
    assert read_files("release") == {name: b"user content"}


@pytest.mark.slow
def test_large_export_writes_a_data_file_and_a_rerun_keeps_notes(monkeypatch):
    program = export._convert_to_onnx(export.OnnxExportModule(trajdist.load("run")).eval())
    monkeypatch.setattr(export, "_convert_to_onnx", lambda _: program)  # conversion takes seconds
    arguments, card = ["export", "run", "--out", "release/m.onnx"], Path("release/m.onnx.md")
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
        invoke_cli(*arguments)
        card.write_text(card.read_text() + "Collected in 2020.\n")
        invoke_cli(*arguments)
    shutil.copytree("release", "moved")
    assert sorted(read_files("moved")) == ["m.onnx", "m.onnx.data", "m.onnx.md"]
    predictor, session = trajdist.load("run"), onnxruntime.InferenceSession("moved/m.onnx")
    (outputs,) = session.run(None, {"images": predictor.prepare([IMAGE_PATH])})
    np.testing.assert_allclose(outputs, predictor.probabilities([IMAGE_PATH]), atol=1e-5)
    assert "m.onnx.data" in card.read_text()

    invoke_cli(*arguments)

    assert sorted(read_files("release")) == ["m.onnx", "m.onnx.md"]
    assert card.read_text().count("Collected in 2020.") == 1
    assert "m.onnx.data" not in card.read_text()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_merge_notes_keeps_notes_in_their_sections_and_drops_stale_lines(has_checksums):
    if has_checksums:
        previous_card = merge_notes(
            render_model_card(Path("run/best.safetensors"), "m.onnx", 1e-6), ""
        )
    else:
        previous_card = Path("model.onnx.md").read_text()
    table = "From two sites:\n\n| site | city | year |\n|---|---|---|\n| A | B | 2020 |"
    previous_card = (
        previous_card.replace("## Data\n", f"## Data\n{table}\n") + "## Contact\n\nThe lab."
    )
    generated_card = render_model_card(Path("run/model.safetensors"), "m.onnx", 2e-6)

    card = merge_notes(generated_card, previous_card)

    expected = generated_card.replace("## Metrics", f"{table}\n\n## Metrics")
    assert card.partition("<!--")[0] == f"{expected}\n## Contact\n\nThe lab.\n\n"
    assert merge_notes(generated_card, card) == card


@pytest.mark.parametrize("name", ["cohort", "synthetic", "run"])
def test_the_demo_refuses_a_directory_with_other_data(name):
    shutil.copytree("run" if name == "run" else "cohort", f"project/{name}")
    with pytest.raises(TrajdistError, match=f"project/{name} exists, and is not the demo's"):
        invoke_cli("demo", "--out", "project")
    assert list(Path("project").iterdir()) == [Path("project", name)]


@pytest.mark.parametrize("name", ["study.yaml", "study.json", "study.html", "fingerprints.json"])
def test_a_study_refuses_a_directory_with_an_unrelated_file(name):
    Path("project").mkdir()
    Path("project", name).write_text("user content")
    with pytest.raises(TrajdistError, match=f"{name} exists, and no study wrote it"):
        invoke_cli("study", "study/study/study.yaml", "out=project")
    assert read_files("project") == {name: b"user content"}
