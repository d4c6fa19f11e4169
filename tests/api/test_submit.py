"""`trajdist.submit`, up to the point of queueing."""

import pandas as pd
import pytest
import torch
from typer.main import get_command

import trajdist
from tests.support import REPOSITORY_ROOT, SMOKE_CONFIG_PATH
from trajdist.cli import app

DRY_RUN_OPTIONS = {"profile": REPOSITORY_ROOT / "slurm/gpu.yaml", "dry_run": True}


def parse_command_line(submission):
    ((name, *arguments),) = submission.command_lines
    return get_command(app).commands[name].make_context(name, arguments).params


def test_training_job_reads_the_resolved_config(cohort, tmp_path):
    rng_state = torch.get_rng_state()
    overrides = {"data.path": cohort.location, "out": tmp_path / "run"}
    submission = trajdist.submit(
        "pretrain", SMOKE_CONFIG_PATH, overrides, slurm={"nodes": 2}, **DRY_RUN_OPTIONS
    )
    ((name, config_path),) = submission.command_lines
    assert name == "train"
    assert config_path.startswith(str(tmp_path / "run/slurm-logs/config-"))
    assert "#SBATCH --nodes=2\n" in submission.script
    assert submission.job_id is None
    assert not list(tmp_path.iterdir())
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_python_arguments_become_an_equivalent_command_line(manifest):
    options = {"size": 32, "test": 0, "seed": -1, "skip_bad": True, "detect_copies": False}
    submission = trajdist.submit(
        "pack", manifest, "a cohort", keep="age", missing=["-1", "?"], **options, **DRY_RUN_OPTIONS
    )
    parameters = parse_command_line(submission)
    assert parameters.items() >= options.items()
    assert (str(parameters["manifest"]), str(parameters["out"])) == (str(manifest), "a cohort")
    assert (list(parameters["keep"]), list(parameters["missing"])) == (["age"], ["-1", "?"])


def test_predict_job_keeps_the_order_of_its_positional_arguments(finished_run, manifest):
    inputs = [manifest, manifest.parent]
    submission = trajdist.submit("predict", inputs=inputs, run=finished_run, **DRY_RUN_OPTIONS)
    parameters = parse_command_line(submission)
    assert str(parameters["run"]) == str(finished_run)
    assert list(map(str, parameters["inputs"])) == list(map(str, inputs))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["demo"], {}, "cannot submit 'demo'"),
        (["evaluate", "run"], {"splat": "val"}, "unexpected keyword argument 'splat'"),
        (["evaluate", "run"], {"split": "foo"}, "split must be"),
        (["evaluate", "absent"], {}, "run: there is no absent"),
        (["pack", pd.DataFrame(), "cohort"], {}, "cannot receive a DataFrame as manifest"),
        (["train"], {"callbacks": [trajdist.Callback()]}, "cannot receive Callback instances"),
        (["train"], {"slurm": {"partiton": "gpu"}}, "did you mean partition"),
    ],
)
def test_invalid_call_is_rejected_before_queueing(arguments, options, message):
    with pytest.raises(trajdist.TrajdistError, match=message):
        trajdist.submit(*arguments, **options, **DRY_RUN_OPTIONS)
