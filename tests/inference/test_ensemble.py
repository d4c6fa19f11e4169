"""Several runs as one ensemble, in `load`, `predict` and `export`."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import trajdist
from tests.support import (
    STORED_DIRECTORY,
    build_smoke_config,
    invoke_cli,
    pack_rows,
    train_in_process,
    write_manifest,
)
from tests.volumes import write_tiff
from trajdist.artifacts.weights import read_model_info, save_weights
from trajdist.errors import TrajdistError
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.inference import samples
from trajdist.inference.ensemble import average_outputs, check_ensemble_members
from trajdist.inference.export import OnnxExportModule
from trajdist.inference.model_card import render_model_card
from trajdist.inference.stored_evaluations import find_evaluations
from trajdist.models.spec import Calibration
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task
from trajdist.utils.files import compute_sha256

WEIGHTS_PATH = STORED_DIRECTORY / "run/best.safetensors"
EARLY_WARNING_DIRECTORY = STORED_DIRECTORY / "early-warning"
VOLUME_WEIGHTS_PATH = STORED_DIRECTORY.parent / "version-2/volumes/run/best.safetensors"


def write_member(directory, source_path, temperature=1, **spec_changes):
    """Write a run with random weights and the changed spec of `source_path`. Return its weights."""
    info = read_model_info(source_path)
    spec = info.spec.model_copy(update=spec_changes)
    torch.manual_seed(temperature)
    weights = OBJECTIVES[spec.objective].model_class(spec).state_dict()
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    changes = {"spec": spec, "calibration": Calibration(temperature=temperature)}
    save_weights(directory / "best.safetensors", weights, info.model_copy(update=changes))
    return directory / "best.safetensors"


@pytest.fixture
def runs(tmp_path):
    """Two runs whose backbones, image sizes, embedding widths and calibrations differ."""
    shutil.copytree(WEIGHTS_PATH.parent, tmp_path / "first")
    snapshot = read_model_info(WEIGHTS_PATH).spec.snapshot
    snapshot = snapshot.model_copy(update={"backbone": "test_resnet", "options": {}})
    write_member(tmp_path / "second", WEIGHTS_PATH, 3, snapshot=snapshot, image_size=48, dim=12)
    return [tmp_path / "first", tmp_path / "second"]


@pytest.fixture
def image_paths(tmp_path):
    manifest = write_manifest(tmp_path / "images", [(patient, 0, 0) for patient in range(3)])
    return sorted(manifest.parent.glob("*.png"))


def test_load_averages_the_members_and_decodes_once(runs, image_paths, monkeypatch):
    members = list(map(trajdist.load, runs))
    first, second = (member.probabilities(image_paths) for member in members)
    assert np.abs(first - second).min() > 1e-3
    ensemble = trajdist.load(runs)
    monkeypatch.setattr(samples, "load_source", load_source := Mock(wraps=samples.load_source))
    np.testing.assert_allclose(ensemble.probabilities(image_paths), (first + second) / 2)
    assert load_source.call_count == len(image_paths)
    assert ensemble.calibration.thresholds == {}

    embeddings = ensemble.embed_images(image_paths)
    member_embeddings = [member.embed_images(image_paths) for member in members]
    similarities = [vectors @ vectors.T for vectors in member_embeddings]
    np.testing.assert_allclose(embeddings @ embeddings.T, np.mean(similarities, 0), atol=1e-5)
    assert ensemble.embed_images([]).shape == (0, embeddings.shape[1])
    maps = [np.array(next(predictor.heat_maps(image_paths))) for predictor in (ensemble, *members)]
    assert not any(np.array_equal(maps[0], member_map) for member_map in maps[1:])
    with pytest.raises(TrajdistError, match="each of `members`"):
        ensemble.to_module()
    with pytest.raises(TrajdistError, match="the list of runs is empty"):
        trajdist.load([])


def test_the_predict_command_separates_runs_from_inputs(runs, image_paths, tmp_path):
    expected = trajdist.load(runs).probabilities(image_paths)[:, 1]
    for second_run in (runs[1], runs[1] / "best.safetensors"):
        invoke_cli("predict", runs[0], second_run, tmp_path / "images", "--out", tmp_path / "p.csv")
        np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["probability"], expected)
    with pytest.raises(TrajdistError, match="every argument is a run"):
        invoke_cli("predict", *runs)
    with pytest.raises(TrajdistError, match="Give all runs before the inputs"):
        invoke_cli("predict", runs[0], image_paths[0], runs[1])
    with pytest.raises(TrajdistError, match="has the same weights as"):
        invoke_cli("predict", runs[0], WEIGHTS_PATH, image_paths[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": ["alive", "died"]}, "task: binary with the classes"),
        ({"horizon": 30}, "data.horizon: 30"),
        ({"stored_size": 100}, "pack --size: 100"),
        ({"depth_mapping": "value_range"}, "pack --depth-mapping: value_range"),
        ({"preprocessing": Preprocessing(greyscale=True)}, "options: --greyscale"),
        ({"objective": "trajectory"}, "objective: trajectory"),
    ],
)
def test_members_must_share_their_inputs_and_outputs(tmp_path, changes, message):
    with pytest.raises(TrajdistError, match=message):
        check_ensemble_members([WEIGHTS_PATH, write_member(tmp_path, WEIGHTS_PATH, **changes)])


def test_other_members_that_cannot_be_averaged(tmp_path):
    named_paths = [write_member(tmp_path / name, WEIGHTS_PATH, label_name=name) for name in "ab"]
    for paths, message in [
        ([WEIGHTS_PATH, *named_paths], "label name: 'b'"),
        ([WEIGHTS_PATH, VOLUME_WEIGHTS_PATH], "snapshot.unit: visit"),
        ([WEIGHTS_PATH, STORED_DIRECTORY / "pretraining/run/model.safetensors"], "no predictions"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            check_ensemble_members(paths)


def test_regressions_are_averaged_in_the_unit_of_the_label(tmp_path):
    regression = {"task": "regression", "classes": [], "logits": 1}
    paths = [
        write_member(tmp_path / str(mean), WEIGHTS_PATH, fitted=[mean, std], **regression)
        for mean, std in [(50, 10), (60, 2)]
    ]
    check_ensemble_members(paths)
    tasks = [build_task(read_model_info(path).spec) for path in paths]
    outputs = [task.compute_calibrated_outputs(np.ones((1, 1))) for task in tasks]
    assert average_outputs(outputs, tasks).tolist() == [[61]]


def test_survival_risks_are_averaged_at_the_times_of_the_first_member(tmp_path, image_paths):
    survival = {"task": "survival", "classes": ["censored", "event"]}
    paths = [
        write_member(tmp_path / "first", WEIGHTS_PATH, 1, fitted=[1, 8], **survival),
        write_member(tmp_path / "second", WEIGHTS_PATH, 2, fitted=[2, 5], **survival),
    ]
    first, second = (1 - trajdist.load(path).probabilities(image_paths) for path in paths)
    # Time 1 is half of the first interval, and time 8 is twice the second one after its start.
    interpolated = [second[:, 0] ** 0.5, second[:, 0] * (second[:, 1] / second[:, 0]) ** 2]
    expected = 1 - (first + np.column_stack(interpolated)) / 2
    ensemble = trajdist.load(paths)
    assert ensemble.classes == ["risk_by_1", "risk_by_8"]
    np.testing.assert_allclose(ensemble.probabilities(image_paths), expected)
    graph = OnnxExportModule(ensemble)
    (outputs,) = graph(torch.from_numpy(ensemble.prepare(image_paths)))
    np.testing.assert_allclose(outputs.detach(), expected, atol=1e-5)


@pytest.mark.usefixtures("use_threads")
def test_early_warning_risks_are_averaged(tmp_path):
    first_path = EARLY_WARNING_DIRECTORY / "run/best.safetensors"
    histories = read_model_info(first_path).spec.histories
    histories = histories.model_copy(update={"inputs": histories.inputs[::-1], "window": 2})
    paths = [first_path, write_member(tmp_path, first_path, 3, histories=histories)]
    manifest = EARLY_WARNING_DIRECTORY / "histories.csv"
    ensemble, first, second = (
        trajdist.predict(run, manifest).set_index(["patient", "time"]).filter(like="risk")
        for run in (paths, *paths)
    )
    assert (first - second).abs().max(axis=None) > 1e-3
    pd.testing.assert_frame_equal(ensemble, (first + second) / 2)


@pytest.mark.slow
def test_an_ensemble_of_visits_averages_attention_also_in_onnx(tmp_path):
    paths = [VOLUME_WEIGHTS_PATH, write_member(tmp_path, VOLUME_WEIGHTS_PATH, 3)]
    volume_path = tmp_path / "volume.tiff"
    write_tiff(volume_path, np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint16))
    ensemble, members = trajdist.load(paths), list(map(trajdist.load, paths))
    attentions = [member.compute_attention(volume_path)["attention"] for member in members]
    expected_attention = np.mean(attentions, axis=0)
    np.testing.assert_allclose(
        ensemble.compute_attention(volume_path)["attention"], expected_attention, rtol=1e-6
    )
    invoke_cli("export", *paths, "--out", tmp_path / "model.onnx")
    inputs = {"images": ensemble.prepare([volume_path])}
    inputs["positions"] = (np.arange(4, dtype=np.float32) + 0.5) / 4
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    outputs, attention = session.run(None, inputs)
    expected = np.mean([member.probabilities([volume_path]) for member in members], axis=0)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(attention, expected_attention, atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["thresholds"]) == {}


def test_the_card_describes_every_member(runs):
    paths = [run / "best.safetensors" for run in runs]
    card = render_model_card(paths, "model.onnx", 0, ensemble_thresholds={"1": 0.321})
    assert "An ensemble of 2 models" in card and "| 1 | 0.321 |" in card
    assert "Member 1 is a vit" in card and "Member 2 is a test_resnet at 48 px" in card
    assert "divided by 3." in card and "have not been evaluated" in card
    assert str(runs[0].parent) not in card


def test_evaluations_are_matched_by_the_digests_of_their_members(runs):
    paths = [run / "best.safetensors" for run in runs]
    digests = list(map(compute_sha256, paths))
    shutil.rmtree(runs[0] / "eval")
    results = {"split": "test", "cohort": "", "by": {}, "weights": paths[0].name}
    results["step"] = read_model_info(paths[0]).step
    for directory, member_digests in {
        runs[0] / "eval/older": None,
        runs[0] / "eval/single": digests[:1],
        runs[0] / "eval/pair": digests,
        runs[0] / "eval/triple": [*digests, "0" * 64],
        runs[1] / "eval/reversed": digests[::-1],
    }.items():
        directory.mkdir(parents=True)
        members = (
            {"members": [{"sha256": digest} for digest in member_digests]} if member_digests else {}
        )
        (directory / "metrics.json").write_text(json.dumps(results | members))
    assert list(dict(find_evaluations(paths))) == ["pair", "reversed"]
    assert list(dict(find_evaluations(paths[:1]))) == ["older", "single"]


@pytest.mark.slow
def test_the_export_has_the_threshold_and_the_results_of_the_evaluated_ensemble(tmp_path):
    rows = [(patient, 0, patient % 2) for patient in range(60)]
    cohort = pack_rows(tmp_path, rows, val=0.5, test=0.25)
    settings = {"data.image_size": 32, "train.steps": 2, "validation.every": 2}
    runs = [
        train_in_process(
            build_smoke_config(cohort, tmp_path / str(seed), settings | {"seed": seed})
        )
        for seed in (0, 1)
    ]
    invoke_cli("evaluate", *runs)
    invoke_cli("export", *runs[::-1], "--out", tmp_path / "model.onnx")
    (metrics_path,) = runs[0].glob("eval/*/metrics.json")
    operating_points = json.loads(metrics_path.read_text())["operating_points"]
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["thresholds"]) == {
        "1": pytest.approx(operating_points["1"]["threshold"])
    }
    assert metrics_path.parent.name in (tmp_path / "model.onnx.md").read_text()
    assert "not been evaluated" in render_model_card(runs[0] / "best.safetensors", "a.onnx", 0)
