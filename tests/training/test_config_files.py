"""Training never discards a config that the user wrote."""

import shutil
from pathlib import Path

import pytest

from tests.support import SMOKE_CONFIG_PATH, STORED_DIRECTORY, invoke_cli
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.config.loading import load_config, to_yaml
from trajdist.errors import TrajdistError
from trajdist.experiments.design import StudyDesign
from trajdist.training.setup import open_training_data


@pytest.fixture(autouse=True)
def use_stored_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))


@pytest.mark.parametrize(
    "text",
    [
        "data:\n  path: cohort\n",
        "# My notes\n" + (STORED_DIRECTORY / "run/config.yaml").read_text(),
    ],
)
def test_a_config_in_the_output_directory_is_not_replaced(text):
    (path := Path("project/config.yaml")).parent.mkdir()
    path.write_text(text)
    with pytest.raises(TrajdistError, match="not written by a run"):
        invoke_cli("train", path, "out=project", "data.image_size=16")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == text


@pytest.mark.parametrize("is_version_1", [True, False])
def test_a_run_that_wrote_only_its_config_starts_again(is_version_1):
    config, run = load_config(Path("run/config.yaml")), RunDirectory(Path("killed"))
    run.write_config(config)
    if is_version_1:
        shutil.copy("run/config.yaml", run.config_path)
    assert run.find_resume_checkpoint(config, open_training_data(config)) is None


def test_edits_to_the_config_of_a_started_run_survive():
    run = RunDirectory(Path("run"))
    config = run.read_config()
    run.config_path.write_text(text := "# My notes\n" + to_yaml(config))
    assert run.find_resume_checkpoint(config, open_training_data(config)) is not None
    run.write_config(config)
    assert run.config_path.read_text() == text
    for step_count in (50, 60):
        run.write_config(load_config(run.config_path, [f"train.steps={step_count}"]))
    assert run.read_config().train.steps == 60
    assert [path.read_text() for path in run.path.glob("config.edited-*.yaml")] == [text]


def test_a_study_keeps_the_users_settings_file():
    design = StudyDesign(
        load_config(SMOKE_CONFIG_PATH, ["data.path=study/cohort", "out=study/study"])
    )
    design.config_path.write_text(text := "# My notes\n" + design.config_path.read_text())
    design.save_metadata([design.cohort])
    assert Path("study/study/study.edited-1.yaml").read_text() == text
    design.fingerprints_path.unlink()
    with pytest.raises(TrajdistError, match=r"study\.yaml exists, and no study wrote it"):
        design.validate_setup()
