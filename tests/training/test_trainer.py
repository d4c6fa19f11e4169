import json
import platform
import shutil
from importlib import metadata

import accelerate
import numpy as np
import pytest
import timm
import torch

from tests.support import (
    build_smoke_config,
    copy_as_interrupted_run,
    count_logged_steps,
    flatten_weights,
    load_tensorboard_events,
    pack_rows,
    read_training_metrics,
    train_in_process,
    wait_until,
)
from trajdist.artifacts import checkpoints
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_model_info
from trajdist.distributed.runtime import open_runtime
from trajdist.errors import TrajdistError
from trajdist.training.dry_run import execute_dry_run
from trajdist.training.train_module import TrainModule


class SimulatedCrash(BaseException):
    pass


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def crash_before_step(step, monkeypatch):
    take_step = TrainModule.step

    def take_step_or_crash(self, batch):
        if self.completed_steps + 1 == step:
            raise SimulatedCrash
        return take_step(self, batch)

    monkeypatch.setattr(TrainModule, "step", take_step_or_crash)


def test_metrics_records_have_global_counts_and_consistent_terms(finished_run, cohort):
    lines = read_training_metrics(finished_run)
    assert [line["step"] for line in lines] == list(range(1, 21))
    epoch = lines[:4]
    assert sum(line["n_snapshots"] for line in epoch) == len(
        cohort.get_patient_rows(cohort.get_split_patients("train"))
    )
    for line in lines:
        term_sum = line["snapshot_loss"] + line["trajectory_loss"] + line["mmd"]
        assert line["loss"] == pytest.approx(term_sum, rel=1e-5)
        # With `log.every=1`, data_wait_s / data_wait_fraction is the duration of the step.
        step_seconds = line["data_wait_s"] / line["data_wait_fraction"]
        assert line["images_per_s"] * step_seconds == pytest.approx(line["n_snapshots"])


def test_tensorboard_has_scalars_images_and_embeddings(finished_run):
    events = load_tensorboard_events(finished_run)
    terms = "loss snapshot_loss trajectory_loss mmd n_snapshots m_trajectories lr grad_norm"
    assert set(events.Tags()["scalars"]) >= {
        *(f"train/{name}" for name in terms.split()),
        *("speed/images_per_s", "speed/data_wait_fraction"),
        *(f"val_{name}/auroc" for name in ("snapshot_all", "snapshot_first", "trajectory")),
    }
    assert set(events.Tags()["images"]) == {"augmented_inputs", "attention_over_visits"}
    logged = [event.value for event in events.Scalars("train/loss")]
    assert logged == pytest.approx([line["loss"] for line in read_training_metrics(finished_run)])
    projector_metadata = (finished_run / "tensorboard/00020/embeddings/metadata.tsv").read_text()
    assert {line.split()[0] for line in projector_metadata.splitlines()[1:]} == {
        "snapshot",
        "trajectory",
    }


@pytest.mark.slow
def test_the_best_weights_are_those_of_the_best_validation(cohort, tmp_path):
    settings = {"validation.every": 1, "validation.metric": "log_loss", "train.steps": 8}
    run = train_in_process(build_smoke_config(cohort, tmp_path, settings | {"train.lr": 0.02}))
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = {
        line["step"]: line["validation"]["all"]["log_loss"]
        for line in lines
        if "validation" in line
    }
    assert read_model_info(run / "best.safetensors").step == min(losses, key=losses.get) < 8


@pytest.mark.slow
def test_running_again_resumes_and_logs_each_step_once(finished_run, cohort, tmp_path, monkeypatch):
    config = build_smoke_config(cohort, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        crash_before_step(15, patch)
        train_in_process(config)
    first_attempt = read_training_metrics(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 15, "lo')

    train_in_process(config)

    assert torch.equal(flatten_weights(tmp_path), flatten_weights(finished_run))
    assert read_training_metrics(tmp_path)[:10] == first_attempt[:10]
    assert [line["step"] for line in read_training_metrics(tmp_path)] == list(range(1, 21))
    loss_events = load_tensorboard_events(tmp_path).Scalars("train/loss")
    assert [event.step for event in loss_events] == list(range(1, 21))


def test_a_failed_save_preserves_the_previous_checkpoint(cohort, tmp_path, monkeypatch):
    save_tensors = checkpoints.save_tensors

    def crash_in_second_save(path, tensors):
        save_tensors(path, tensors)
        if "step-000000002" in str(path):
            raise SimulatedCrash

    monkeypatch.setattr(checkpoints, "save_tensors", crash_in_second_save)
    with pytest.raises(SimulatedCrash):
        train_in_process(
            build_smoke_config(cohort, tmp_path, {"checkpoint.every": 1, "checkpoint.keep": 1})
        )
    (checkpoint,) = RunDirectory(tmp_path).checkpoint_manager.list_checkpoints()
    assert (checkpoint.read_model_info().step, checkpoint.find_corruption()) == (1, None)


@pytest.mark.slow
def test_training_continues_while_a_checkpoint_is_written(cohort, tmp_path, monkeypatch):
    save_tensors = checkpoints.save_tensors

    def save_after_two_more_steps(path, tensors):
        wait_until(lambda: count_logged_steps(tmp_path / "slow") == 4)
        assert not (tmp_path / "slow/model.safetensors").exists()
        save_tensors(path, tensors)

    settings = {"checkpoint.every": 2, "train.steps": 4}
    train_in_process(build_smoke_config(cohort, tmp_path / "quick", settings))
    monkeypatch.setattr(checkpoints, "save_tensors", save_after_two_more_steps)
    train_in_process(build_smoke_config(cohort, tmp_path / "slow", settings))
    files = (f"{run}/checkpoints/step-000000002/optimizer.safetensors" for run in ("quick", "slow"))
    assert len({(tmp_path / file).read_bytes() for file in files}) == 1


def test_weights_are_as_readable_as_the_runs_other_files(finished_run):
    # Event files are private, and so are some of the files that other tests write to eval/.
    files = [*finished_run.iterdir(), *finished_run.glob("checkpoints/*/*")]
    assert len({path.stat().st_mode for path in files if path.is_file()}) == 1


def test_old_checkpoints_are_pruned(cohort, tmp_path):
    train_in_process(
        build_smoke_config(cohort, tmp_path, {"checkpoint.every": 1, "train.steps": 4})
    )
    remaining = RunDirectory(tmp_path).checkpoint_manager.list_checkpoints()
    assert [checkpoint.read_model_info().step for checkpoint in remaining] == [3, 4]


def test_a_finished_or_different_run_is_not_modified(
    finished_run, cohort, edge_case_cohort, capsys
):
    original_contents = read_file_contents(finished_run)
    train_in_process(build_smoke_config(cohort, finished_run, {"train.micro_batch": 4}))
    assert "finished already" in capsys.readouterr().out
    with pytest.raises(TrajdistError, match=r"train\.lr was 0\.001 and is now 0\.5"):
        train_in_process(build_smoke_config(cohort, finished_run, {"train.lr": 0.5}))
    with pytest.raises(TrajdistError, match="not the one that the run was trained on"):
        train_in_process(build_smoke_config(edge_case_cohort, finished_run))
    assert read_file_contents(finished_run) == original_contents


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "model.safetensors"])
def test_another_programs_files_are_not_modified(cohort, tmp_path, name):
    (tmp_path / name).write_text("epochs: 3")
    with pytest.raises(TrajdistError, match="Choose another out="):
        train_in_process(build_smoke_config(cohort, tmp_path))
    assert read_file_contents(tmp_path) == {tmp_path / name: b"epochs: 3"}


def test_a_diverging_run_saves_no_non_finite_weights(cohort, tmp_path):
    settings = {"train.lr": 1e30, "train.optimizer": "sgd", "checkpoint.every": 1}
    with pytest.raises(TrajdistError, match="not finite"):
        train_in_process(build_smoke_config(cohort, tmp_path, settings))
    last_checkpoint = RunDirectory(tmp_path).checkpoint_manager.list_checkpoints()[-1]
    assert flatten_weights(last_checkpoint.load_model().state_dict()).isfinite().all()


def test_a_cohort_without_labels_is_rejected(tmp_path):
    cohort = pack_rows(tmp_path, [("a", 0, ""), ("a", 1, "")])
    with pytest.raises(TrajdistError, match="no labelled image"):
        train_in_process(build_smoke_config(cohort, tmp_path / "run"))


def test_a_truncated_shard_is_rejected_before_any_step(cohort, tmp_path):
    cohort_copy = shutil.copytree(cohort.location, tmp_path / "copy")
    (cohort_copy / "shards/val-000000.tar").write_bytes(b"")
    with pytest.raises(TrajdistError, match=r"val-000000\.tar has 0 bytes"):
        train_in_process(build_smoke_config(cohort, tmp_path / "run", {"data.path": cohort_copy}))
    assert not (tmp_path / "run").exists()


def test_a_dry_run_reports_estimates_and_leaves_no_files(cohort, tmp_path, capsys):
    config = build_smoke_config(cohort, tmp_path / "runs/first", {"train.steps": 2})
    with open_runtime(config.train) as runtime:
        execute_dry_run(config, runtime)
    output = capsys.readouterr().out
    for phrase in (
        "step with",
        "validation of 6 patients",
        "checkpoint",
        "Peak memory",
        "for 2 steps",
    ):
        assert phrase in output
    assert list(tmp_path.iterdir()) == []


def test_a_profile_that_would_start_after_the_last_step_warns(cohort, tmp_path, capsys):
    settings = {"data.image_size": 32, "train.steps": 2, "log.profile": 2}
    run = train_in_process(build_smoke_config(cohort, tmp_path, settings))
    assert not (run / "profile").exists()
    assert "log.profile=2 records nothing" in capsys.readouterr().err


@pytest.mark.slow
def test_the_profiler_records_a_few_steps(cohort, tmp_path):
    settings = {"data.image_size": 32, "train.steps": 7, "log.profile": 1}
    profile = train_in_process(build_smoke_config(cohort, tmp_path, settings)) / "profile"
    events = json.loads((profile / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 5
    assert "aten::mm" in (profile / "summary.txt").read_text()


@pytest.mark.slow
def test_each_start_appends_the_versions(cohort, tmp_path):
    settings = {"data.image_size": 32, "train.steps": 2, "checkpoint.every": 1}
    first_run = train_in_process(build_smoke_config(cohort, tmp_path / "first", settings))
    run = copy_as_interrupted_run(first_run, tmp_path / "resumed")
    for _ in range(2):  # the second call finds a finished run, and starts nothing
        train_in_process(build_smoke_config(cohort, run, settings))
    expected = {module.__name__: module.__version__ for module in (torch, timm, accelerate, np)}
    expected |= {"trajdist": metadata.version("trajdist"), "python": platform.python_version()}
    records = list(map(json.loads, (run / "versions.jsonl").read_text().splitlines()))
    assert records == [expected | {"step": 0}, expected | {"step": 1}]
