import shutil

import pandas as pd
import pytest
import torch

from tests.support import (
    build_smoke_config,
    copy_as_interrupted_run,
    invoke_cli,
    load_example_config,
    pack_rows,
    train_in_process,
)
from trajdist.artifacts.weights import read_weights
from trajdist.errors import TrajdistError
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import resolve_training_data

SHORT_RUN_SETTINGS = {"data.image_size": 32, "train.steps": 2, "checkpoint.every": 1}


@pytest.fixture(scope="module")
def pretrained_run(cohort, tmp_path_factory):
    settings = SHORT_RUN_SETTINGS | {"objective": "pretraining"}
    return train_in_process(
        build_smoke_config(cohort, tmp_path_factory.mktemp("pretrained"), settings)
    )


@pytest.fixture(scope="module")
def teacher_run(cohort, tmp_path_factory):
    settings = (
        load_example_config("trajectory_first")
        | SHORT_RUN_SETTINGS
        | {"out": tmp_path_factory.mktemp("teacher")}
    )
    return train_in_process(build_smoke_config(cohort, overrides=settings))


def are_weights_equal(first, second):
    assert first.keys() == second.keys()
    return all(torch.equal(first[name], second[name]) for name in first)


def test_init_snapshot_loads_pretrained_weights_without_a_download(cohort, pretrained_run):
    download_settings = {"snapshot.pretrained": True, "snapshot.backbone": "vit_tiny_patch16_224"}
    config = build_smoke_config(
        cohort, overrides=SHORT_RUN_SETTINGS | download_settings | {"init.snapshot": pretrained_run}
    )
    actual = build_initial_model(
        config, resolve_training_data(config, [cohort])
    ).snapshot.backbone.state_dict()
    assert are_weights_equal(
        actual, read_weights(pretrained_run / "model.safetensors", "snapshot.backbone.")
    )


@pytest.mark.parametrize("freeze", ["[temporal]", "[]"])
def test_a_teacher_is_frozen_or_fine_tuned(cohort, teacher_run, tmp_path, freeze):
    settings = (
        load_example_config("frozen_teacher")
        | SHORT_RUN_SETTINGS
        | {"init.temporal": teacher_run, "train.freeze": freeze}
    )
    run = train_in_process(build_smoke_config(cohort, tmp_path, settings))
    teacher_weights = read_weights(teacher_run / "best.safetensors", "temporal.")
    final_weights = read_weights(run / "model.safetensors", "temporal.")
    assert are_weights_equal(final_weights, teacher_weights) == (freeze != "[]")
    assert (
        max((final_weights[name] - teacher_weights[name]).abs().max() for name in final_weights)
        < 0.01
    )


def test_a_teacher_is_scored_on_whole_histories(cohort, teacher_run):
    assert "all images" not in invoke_cli("evaluate", teacher_run)
    table = pd.read_csv(teacher_run / "eval/test/predictions.csv")
    outputs = ["probability", "label_name", "positive_class"]
    assert list(table) == ["patient", "time", "image", "label", *outputs]
    assert len(table) == cohort.has_trajectory[cohort.get_split_patients("test")].sum()


@pytest.mark.slow
def test_a_run_resumes_after_its_init_source_is_deleted(cohort, pretrained_run, tmp_path):
    source = shutil.copytree(pretrained_run, tmp_path / "source")
    settings = SHORT_RUN_SETTINGS | {"init.snapshot": source, "train.freeze": "[snapshot.backbone]"}
    uninterrupted_run = train_in_process(build_smoke_config(cohort, tmp_path / "whole", settings))
    shutil.rmtree(source)
    resumed_run = train_in_process(
        build_smoke_config(
            cohort, copy_as_interrupted_run(uninterrupted_run, tmp_path / "resumed"), settings
        )
    )
    assert are_weights_equal(
        *(read_weights(run / "model.safetensors") for run in (uninterrupted_run, resumed_run))
    )


@pytest.mark.slow
def test_evaluation_rejects_images_that_pretraining_used(cohort, tmp_path):
    other_cohort = pack_rows(tmp_path, [(p, 0, p % 2) for p in range(4)], size=cohort.header.size)
    source = train_in_process(
        build_smoke_config(
            other_cohort, tmp_path / "pre", SHORT_RUN_SETTINGS | {"objective": "pretraining"}
        )
    )
    run = train_in_process(
        build_smoke_config(cohort, tmp_path / "run", SHORT_RUN_SETTINGS | {"init.snapshot": source})
    )
    with pytest.raises(TrajdistError, match="trained on 4 of the 4 images"):
        invoke_cli("evaluate", run, "--data", other_cohort.location, "--split", "train")


def test_invalid_init_settings_are_rejected_before_any_output(
    cohort, edge_case_cohort, pretrained_run, teacher_run, tmp_path
):
    for settings, message in [
        ({"init.snapshot": pretrained_run, "data.fold": 0}, "images that this run holds out"),
        ({"init.snapshot": pretrained_run, "data.image_size": 48}, r"set data\.image_size to 32"),
        ({"init.snapshot": pretrained_run, "data.path": edge_case_cohort.location}, "--size 72"),
        ({"init.snapshot": teacher_run}, "trajectory, has no snapshot branch"),
        ({"init.temporal": teacher_run, "temporal.causal": True}, r"set temporal\.causal to False"),
        ({"init.temporal": tmp_path}, "no run has finished there"),
        ({"train.freeze": "[temporal]"}, r"from an init\.temporal"),
        ({"objective": "early_warning"}, "needs a cohort packed with --horizon"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            train_in_process(
                build_smoke_config(cohort, tmp_path / "run", SHORT_RUN_SETTINGS | settings)
            )
        assert not (tmp_path / "run/config.yaml").exists()
