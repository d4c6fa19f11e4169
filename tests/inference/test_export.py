"""The report, heat maps, and the ONNX export."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import trajdist
from tests.support import build_smoke_config, invoke_cli, pack_rows, train_in_process
from trajdist.artifacts.weights import read_model_info
from trajdist.errors import TrajdistError
from trajdist.inference.saliency import compute_heat_maps
from trajdist.models.branches import SnapshotBranch
from trajdist.tasks import build_task
from trajdist.training.model_spec import build_model_spec
from trajdist.training.setup import open_training_data

pytestmark = pytest.mark.slow

MARKUP_LABEL = "=<img src=x>$^{$|"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    rows = [
        (
            f"name{patient}",
            day,
            MARKUP_LABEL if patient % 2 else "no",
            ["F", "f", MARKUP_LABEL][patient % 3],
            20 + patient,
        )
        for patient in range(80)
        for day in range(1 + patient % 2)
    ]
    columns = ("patient", "time", "label", "sex", "age")
    options = {"keep": ["sex", "age"], "task": "binary", "val": 0.3, "test": 0.4}
    cohort = pack_rows(directory, rows, columns, 40, **options)
    train_in_process(build_smoke_config(cohort, directory / "run", {"data.image_size": 32}))
    invoke_cli("evaluate", directory / "run", "--report")
    shutil.rmtree(cohort.location)
    return directory / "run"


def test_results_have_intervals_subgroups_and_the_validation_threshold(run):
    results = json.loads((run / "eval/test/metrics.json").read_text())
    table = pd.read_csv(run / "eval/test/predictions.csv")
    is_positive = table["label"] != "no"
    calibration = read_model_info(run / "best.safetensors").calibration
    lower_bound, upper_bound = results["intervals"]["all"]["auroc"]
    assert lower_bound < results["all"]["auroc"] < upper_bound
    assert results["temperature"] == calibration.temperature != 1
    assert results["intercepts"] == calibration.intercepts != [0, 0]
    (point,) = results["operating_points"].values()
    (threshold,) = calibration.thresholds.values()
    assert point["sensitivity"]["value"] == pytest.approx(
        (table["probability"][is_positive] >= threshold).mean()
    )
    is_female = table["sex"].str.lower() == "f"
    (female_metrics,) = (
        group for name, group in results["by"]["sex"].items() if name.lower() == "f"
    )
    assert female_metrics["auroc"]["value"] == pytest.approx(
        roc_auc_score(is_positive[is_female], table["probability"][is_female])
    )
    patient_counts = [group["patients"] for group in results["by"]["age"].values()]
    assert patient_counts == pytest.approx([8] * 4, abs=2)
    assert set(table["sex"][~is_female]) == {f"'{MARKUP_LABEL}"}


def test_pages_are_self_contained_and_have_no_patient_identifiers(run):
    page = (run / "eval/test/report.html").read_text()
    titles = [
        *("Participant flow", "Characteristics", "Metrics", "Discrimination", "Calibration"),
        *("Operating point", "Confusion matrix", "Decision curve", "Clinical baseline"),
        *("By sex", "By age", "Embeddings", "Methods", "Left to the authors"),
    ]
    assert re.findall("<h2>(.*)</h2>", page) == titles
    assert page.count("<img") == page.count('src="data:image/svg+xml') == 5
    assert "&lt;img src=x&gt;" in page
    image_page = (run / "eval/test/images.html").read_text()
    assert re.findall("<h2>(.*)</h2>", image_page) == ["Timelines", "Heat maps"]
    assert image_page.count("<img") == image_page.count('src="data:image/png') == 2
    assert not re.search(r"name\d|://|/tmp", re.sub(r'src="[^"]*"', "", page + image_page))


def test_the_export_agrees_with_predict_and_has_a_card(run, tmp_path):
    (run / "eval/unrelated").mkdir(parents=True)
    (run / "eval/unrelated/metrics.json").write_text("{")  # the card must skip it
    invoke_cli("export", run, "--out", tmp_path / "model.onnx")
    image_paths = sorted(run.parent.glob("source/*.png"))[:3]
    predictor = trajdist.load(run)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (outputs,) = session.run(None, {"images": predictor.prepare(image_paths)})
    np.testing.assert_allclose(outputs, predictor.probabilities(image_paths), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["outputs"]) == predictor.classes
    assert b"trajdist/" not in (tmp_path / "model.onnx").read_bytes()
    card = (tmp_path / "model.onnx.md").read_text()
    assert "For research only" in card and "| training | 24 |" in card and "| AUROC | 0." in card
    assert "=\\<img src=x\\>" in card and str(run.parent) not in card


def test_predict_writes_heat_maps_and_keeps_unrelated_files(run, tmp_path):
    image_paths = sorted(run.parent.glob("source/*.png"))[:2]
    outputs = ["--heat-maps", tmp_path / "maps", "--out", tmp_path / "out.csv"]
    arguments = ["predict", run, *image_paths, *outputs]
    invoke_cli(*arguments)
    for path in pd.read_csv(tmp_path / "out.csv")["heat_map"]:
        red, _, blue = np.array(Image.open(path)).astype(int).transpose(2, 0, 1)
        assert red.shape == (40, 40) and (red - blue).max() > 100
    shutil.copy(image_paths[0], path)
    with pytest.raises(TrajdistError, match="not an earlier output"):
        invoke_cli(*arguments)


@pytest.mark.parametrize(
    "backbone", [{}, {"snapshot.backbone": "test_resnet", "snapshot.options": "{output_stride: 8}"}]
)
def test_heat_maps_peak_on_the_learned_feature(cohort, backbone):
    config = build_smoke_config(cohort, overrides=backbone)
    spec = build_model_spec(config, open_training_data(config))
    spec = spec.model_copy(update={"stored_size": 64})
    torch.manual_seed(0)
    branch = SnapshotBranch(spec)
    optimizer = torch.optim.Adam(branch.parameters(), 3e-4)
    corners = [(8, 8), (8, 40), (40, 8), (40, 40)]
    for _ in range(30):
        images = torch.rand(8, 1, 64, 64) / 4
        for image, (top, left) in zip(images, corners, strict=False):
            image[:, top : top + 16, left : left + 16] = 1
        optimizer.zero_grad()
        logits = branch(branch.backbone(images))[1]
        torch.nn.functional.cross_entropy(logits, (torch.arange(8) < 4).long()).backward()
        optimizer.step()
    positive_images = list((255 * images[:4]).byte().numpy())
    heat_maps = compute_heat_maps(branch, spec, build_task(spec), positive_images)
    quadrant_sums = heat_maps.reshape(4, 2, 32, 2, 32).sum(axis=(2, 4)).reshape(4, 4)
    assert quadrant_sums.argmax(axis=1).tolist() == [0, 1, 2, 3]
