import json
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

import trajdist
from tests.support import (
    SMOKE_CONFIG_PATH,
    TRAJDIST_COMMAND,
    flatten_weights,
    invoke_cli,
    pack_rows,
    start_forked_process,
    to_override_arguments,
    wait_for_process,
)
from trajdist.errors import TrajdistError
from trajdist.training.validation import Validator
from trajdist.utils.interrupts import STUDY_WORKER_ENV_VAR

pytestmark = pytest.mark.slow

ROWS = [(patient, day, patient % 2) for patient in range(24) for day in range(1 + patient % 2)]
LEARNING_RATES = [1e-4, 1e-2, 1e30]  # the last one diverges
FROZEN_OVERRIDES = {"train.freeze": ["snapshot.backbone", "temporal.backbone"]} | {
    f"augment.{name}": 0 for name in ("zoom", "rotate", "shift", "brightness", "contrast", "gamma")
}
KILL_PLUGIN_SOURCE = """
import signal

import trajdist


@trajdist.register_callback("kill")
class KillCallback(trajdist.Callback):
    def on_checkpoint_end(self, context, step, path):
        signal.raise_signal(signal.SIGKILL)
"""


@pytest.fixture(scope="module", autouse=True)
def skip_attention_figures():
    """Drawing one for each validation would take most of a trial's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trajdist.reporting.figures.plot_attention_weights", lambda *_: None)
        patch.setattr("torch.utils.tensorboard.SummaryWriter.add_figure", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The test shard is deleted, so a sweep that read a test patient would fail."""
    packed = pack_rows(tmp_path_factory.mktemp("sweep"), ROWS, folds=2, val=0.3, test=0.2)
    Path(packed.location, packed.get_split_shards("test")[0].name).unlink()
    return packed


def build_overrides(cohort, output_directory, overrides=None):
    return {
        "data.path": cohort.location,
        "out": output_directory,
        "data.image_size": 32,
        "train.steps": 4,
        "train.lr": LEARNING_RATES,
        "validation.every": 2,
        "checkpoint.every": 1,
        "study.workers": 1,
    } | (overrides or {})


def run_sweep(cohort, output_directory, overrides=None, **options):
    overrides = build_overrides(cohort, output_directory, overrides)
    return trajdist.sweep(SMOKE_CONFIG_PATH, overrides, **options)


@pytest.fixture(scope="module")
def sweep(cohort, tmp_path_factory):
    run_sweep(cohort, output_directory := tmp_path_factory.mktemp("finished") / "sweep")
    return output_directory


@pytest.fixture
def sweep_copy(sweep, tmp_path):
    return shutil.copytree(sweep, tmp_path / "copy", symlinks=True)


def read_results(directory):
    return json.loads((directory / "sweep.json").read_text())


def read_best_validation(run_directory):
    """Return the best AUROC in metrics.jsonl, with its negated loss and its step."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return max(
        (metrics["all"]["auroc"], -metrics["all"]["log_loss"], record["step"])
        for record in records
        if (metrics := record.get("validation"))
    )


def read_hparams_tab(log_directory):
    """Return the values and metrics of each row, as TensorBoard's HParams backend serves them."""
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(log_directory)).Reload()
    provider = MultiplexerDataProvider(multiplexer, str(log_directory))
    context = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=100, allowed_statuses=api_pb2.Status.values()
    )
    response = list_session_groups.Handler(RequestContext(), context, "", request).run()
    return {
        group.name.partition("/")[2]: {
            **{key: getattr(cell, cell.WhichOneof("kind")) for key, cell in group.hparams.items()},
            **{metric.name.tag: metric.value for metric in group.metric_values},
        }
        for group in response.session_groups
    }


def test_best_links_to_the_trial_with_the_best_validation_score(sweep):
    results = read_results(sweep)
    *finished_trials, diverged_trial = results["trials"]
    scores = {}
    for trial in finished_trials:
        scores[trial["name"]] = read_best_validation(sweep / "trials" / trial["name"])
        metrics = trial["metrics"]
        assert (metrics["auroc"], -metrics["log_loss"], trial["best_step"]) == scores[trial["name"]]
    best_name = max(scores, key=scores.get)
    assert results["best"]["trials"] == [best_name]
    assert (sweep / "best").resolve() == sweep / "trials" / best_name
    assert diverged_trial["status"] == "diverged" and "not finite" in diverged_trial["error"]
    table = pd.read_csv(sweep / "sweep.csv")
    assert table["trial"][0] == best_name and "optimistic" in table["note"][0]
    assert table["val_auroc"][0] == pytest.approx(scores[best_name][0])
    assert list(table["status"]) == ["finished", "finished", "diverged"]


def test_trial_equals_an_ordinary_run_without_checkpoints(sweep, cohort, tmp_path):
    overrides = build_overrides(cohort, tmp_path, {"train.lr": 1e-2})
    run = trajdist.train(SMOKE_CONFIG_PATH, overrides).path
    trial = sweep / "trials/train.lr=0.01"
    assert torch.equal(flatten_weights(trial), flatten_weights(run))
    assert (trial / "best.safetensors").exists() and not list(sweep.rglob("checkpoints"))


def test_hparams_tab_has_each_trial_with_its_best_metrics(sweep):
    expected = {
        trial["name"]: pytest.approx(
            {"status": trial["status"], **trial["values"]}
            | {f"best_val/{name}": value for name, value in trial["metrics"].items()}
        )
        for trial in read_results(sweep)["trials"]
    }
    assert read_hparams_tab(sweep) == expected


def test_changed_grid_reuses_trials_and_evaluations_stay_with_their_weights(sweep_copy, cohort):
    first_best = (sweep_copy / "best").resolve()
    trajdist.evaluate(sweep_copy / "best", split="val", report=False)
    other_lr = 1e-2 if first_best.name == "train.lr=0.0001" else 1e-4
    overrides = {"train.lr": [other_lr], "temporal.dilations": [[1], [1, 2, 4]]}
    arguments = to_override_arguments(build_overrides(cohort, sweep_copy, overrides))
    output = invoke_cli("sweep", SMOKE_CONFIG_PATH, *arguments)
    assert "1 of the sweep's 2 trials remain" in output and "optimistic" in output
    assert "kept but not ranked: 2" in output
    assert (sweep_copy / "best").resolve() != first_best
    assert (first_best / "eval/val/metrics.json").exists()
    assert not (sweep_copy / "best/eval").exists()
    rows = read_hparams_tab(sweep_copy).values()
    assert {row["temporal.dilations"] for row in rows} == {"[1]", "[1,2,4]"} and len(rows) == 2

    run_sweep(cohort, sweep_copy)
    assert (sweep_copy / "best").resolve() == first_best
    assert len(list(sweep_copy.glob("trials/*"))) == 4


def test_changed_base_config_or_cohort_is_rejected(sweep_copy, cohort, tmp_path):
    with pytest.raises(TrajdistError, match=r"another sweep.*\n  train\.steps was 4 and is now 5$"):
        run_sweep(cohort, sweep_copy, {"train.steps": 5})
    other_cohort = pack_rows(tmp_path, ROWS, image_seed=1, val=0.3)
    with pytest.raises(TrajdistError, match=r"split of data\.path changed"):
        run_sweep(other_cohort, sweep_copy)


def test_sweep_without_a_selectable_trial_raises_and_removes_the_link(sweep_copy, cohort):
    with pytest.raises(TrajdistError, match="no settings were selected"):
        run_sweep(cohort, sweep_copy, {"train.lr": [1e30]})
    assert read_results(sweep_copy)["best"] is None and not (sweep_copy / "best").is_symlink()


def test_non_finite_validation_is_divergence_but_other_errors_stop_the_sweep(
    cohort, tmp_path, monkeypatch
):
    predict_patients = Validator.predict_patients

    def predict_or_fail(validator, *arguments, **options):
        if validator.train_module.config.seed == 1:
            raise TrajdistError("the disk is full")
        for parameter in validator.train_module.objective.model.parameters():
            parameter.data.fill_(torch.nan)
        return predict_patients(validator, *arguments, **options)

    monkeypatch.setattr(Validator, "predict_patients", predict_or_fail)
    with pytest.raises(TrajdistError, match="in the trial seed=1, the disk is full"):
        run_sweep(cohort, tmp_path, {"train.lr": 1e-3, "seed": [0, 1]})
    (outcome_path,) = tmp_path.glob("trials/*/outcome.json")
    assert "predictions are not finite" in outcome_path.read_text()


def test_frozen_fold_trials_share_features_and_none_is_best(cohort, tmp_path):
    overrides = FROZEN_OVERRIDES | {"train.lr": 1e-3, "data.fold": [0, 1]}
    assert run_sweep(cohort, tmp_path, overrides, part="1/2") is None
    results = run_sweep(cohort, tmp_path, overrides, part="2/2")
    names = ["data.fold=0", "data.fold=1"]
    logs = [(tmp_path / "trials" / name / "log.txt").read_text() for name in names]
    assert ["Computing the features" in log for log in logs] == [True, False]
    assert results["best"]["trials"] == names and not (tmp_path / "best").is_symlink()
    members = sorted(path.resolve() for path in (tmp_path / "members").iterdir())
    assert members == [tmp_path / "trials" / name for name in names]


def test_workers_train_on_features_that_the_parent_computed(cohort, tmp_path, monkeypatch):
    def run_worker_in_process(command, env):
        with monkeypatch.context() as patch:
            patch.setenv(STUDY_WORKER_ENV_VAR, env[STUDY_WORKER_ENV_VAR])
            invoke_cli(*command[len(TRAJDIST_COMMAND) :])
        assert not (tmp_path / "sweep.json").exists()
        return Mock(wait=lambda: 0)

    monkeypatch.setattr("trajdist.experiments.runner.subprocess", Mock(Popen=run_worker_in_process))
    overrides = FROZEN_OVERRIDES | {"train.lr": [1e-5, 1e-3], "study.workers": 2}
    assert len(run_sweep(cohort, tmp_path, overrides)["candidates"]) == 2
    assert len(list(tmp_path.glob("features/*/segment-*"))) == 2  # one for each backbone
    assert not any("Computing" in path.read_text() for path in tmp_path.glob("trials/*/log.txt"))


def test_killed_sweep_resumes_to_the_same_results(sweep, cohort, tmp_path):
    (plugin_path := tmp_path / "kill_plugin.py").write_text(KILL_PLUGIN_SOURCE)
    output_directory = tmp_path / "sweep"
    overrides = {"plugins": plugin_path, "callbacks": "kill"}
    arguments = to_override_arguments(build_overrides(cohort, output_directory, overrides))
    process = start_forked_process(*TRAJDIST_COMMAND, "sweep", SMOKE_CONFIG_PATH, *arguments)
    output = wait_for_process(process, expect_success=False)
    assert process.returncode == -signal.SIGKILL, output
    assert run_sweep(cohort, output_directory) == read_results(sweep)
    assert "Resuming after" in (output_directory / "trials/train.lr=0.0001/log.txt").read_text()


def test_invalid_trial_is_rejected_before_any_training(cohort, tmp_path):
    cohort_without_validation = pack_rows(tmp_path, ROWS)
    for overrides, message in [
        ({"data.path": cohort_without_validation.location}, "has no labelled patient"),
        ({"objective": "pretraining"}, "no validation score"),
        ({"validation.metric": "mae"}, "not a metric of a binary task"),
        ({"train.strategy": "zero2"}, "each trial uses one device"),
        ({"data.feature_cache": tmp_path / "cache"}, "the backbones must be frozen"),
        ({"data.fold": [0, 2]}, r"at the grid point train\.lr=0\.0001 data\.fold=2, "),
        ({"snapshot.backbone": ["vit_tiny_patch16_224", "vit_absent"]}, "backbone=vit_absent, "),
        ({"snapshot.backbone": f"local-dir:{tmp_path}/absent"}, "which is not a directory"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            run_sweep(cohort, tmp_path / "sweep", overrides)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.yaml", "not by a sweep"),
        ("study.yaml", "not by a sweep"),
        ("sweep.csv", "no sweep wrote it"),
        ("trials.json", "no sweep wrote it"),
        ("best", "no sweep wrote it"),
    ],
)
def test_unrelated_output_directory_is_left_unchanged(cohort, tmp_path, name, message):
    (tmp_path / name).write_text("[1]")
    with pytest.raises(TrajdistError, match=message):
        run_sweep(cohort, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]


def test_directory_in_place_of_the_link_is_not_replaced(sweep, cohort, tmp_path):
    with pytest.raises(TrajdistError, match="best is not a symbolic link"):
        run_sweep(cohort, shutil.copytree(sweep, tmp_path / "copy"))


def test_submit_creates_a_job_array(cohort, tmp_path):
    overrides = build_overrides(cohort, tmp_path / "sweep", {"study.workers": None})
    submission = trajdist.submit("sweep", SMOKE_CONFIG_PATH, overrides, dry_run=True)
    assert "--array=0-2" in submission.script and not (tmp_path / "sweep").exists()
    assert submission.command_lines[2][2:] == ["train.lr=[0.0001, 0.01, 1.0e+30]", "--part", "3/3"]
