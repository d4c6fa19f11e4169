"""The login-node checks and the sbatch script of `submit`. These tests need no Slurm."""

import pickle
import re
import shlex

import pytest

from tests.support import REPOSITORY_ROOT, SMOKE_CONFIG_PATH, invoke_cli
from trajdist.cli.outcome import exit_status
from trajdist.cluster.job import Job
from trajdist.cluster.profile import PROFILE_READER, load_profile
from trajdist.errors import TrajdistError


@pytest.fixture
def render_script(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_command = ("train", SMOKE_CONFIG_PATH, f"data.path={cohort.location}", "out=run")

    def render_command(*overrides, command=train_command):
        profile = ["--profile", REPOSITORY_ROOT / "slurm/gpu.yaml"]
        return invoke_cli("submit", *command, *overrides, *profile, "--dry-run")

    return render_command


def parse_options(script):
    lines = [line for line in script.splitlines() if line.startswith("#SBATCH")]
    return dict(shlex.split(line.removeprefix("#SBATCH"))[0].partition("=")[::2] for line in lines)


def test_script_follows_the_profile_with_one_task_per_gpu(render_script, tmp_path):
    names = ["slurm.partition=gpu", "slurm.account=007", "slurm.qos=long", "slurm.constraint=a|b"]
    script = render_script(
        *names, "slurm.nodes=3", "slurm.setup=[module load cuda]", "slurm.sbatch={exclusive: true}"
    )
    expected = {"--partition": "gpu", "--account": "007", "--qos": "long", "--constraint": "a|b"}
    expected |= {"--nodes": "3", "--gpus-per-node": "4", "--ntasks-per-node": "4", "--time": "720"}
    expected |= {"--signal": "USR2@120", "--requeue": "", "--exclusive": "", "--mem": "128G"}
    assert parse_options(script).items() >= expected.items()
    assert script.index("\nmodule load cuda\n") < script.index("\nsrun ")
    assert list(tmp_path.iterdir()) == []


def test_pack_requests_one_task_and_no_gpu(render_script, manifest):
    command = ["pack", manifest, "--out", "cohort", "--size", 64]
    options = parse_options(render_script("slurm.nodes=2", command=command))
    assert options["--nodes"] == "1"
    assert options["--ntasks-per-node"] == "1"
    assert "--gpus-per-node" not in options


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrate=1", "did you mean train.lr"),
        ("data.path=absent", "not a cohort"),
        ("snapshot.backbone=vit_smal", "timm has no backbone"),
        ("train.class_weights=[1]", "one weight for each"),
        ("slurm.partiton=gpu", "did you mean partition"),
        ("slurm.name=a\nrm -r x", "name="),
        ("slurm.time_minutes=1", "notice_seconds must be shorter"),
        ("out=100%j", "slurm.logs=DIR"),
    ],
)
def test_invalid_settings_are_rejected_before_queueing(render_script, override, message):
    with pytest.raises(TrajdistError, match=message):
        render_script(override)


def test_invalid_commands_are_rejected_before_queueing(
    render_script, finished_run, edge_case_cohort
):
    for command, message in [
        (["trian"], "did you mean train"),
        (["study", "data.path=cohort", "--part", "2/8"], "cannot submit --part 2/8"),
        (["pack", "absent.csv", "--out", "cohort"], "no absent.csv"),
        (["evaluate", finished_run, "--data", edge_case_cohort.location], "its task is"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            render_script(command=command)
    with pytest.raises(AssertionError, match="No such option"):
        render_script(command=["evaluate", finished_run, "--splat", "val"])


def test_profiles_load_and_the_docs_list_every_key():
    assert len([load_profile(path, []) for path in REPOSITORY_ROOT.glob("slurm/*.yaml")]) == 2
    documented_names = re.findall(r"`(\w+)`", (REPOSITORY_ROOT / "docs/slurm.md").read_text())
    assert set(PROFILE_READER.dotted_keys) <= set(documented_names)


def test_pickled_jobs_keep_their_import_paths_and_field_names(tmp_path):
    job = Job(exit_status, ["inspect", "cohort"], tmp_path, max_requeues=1)
    pickled_job = pickle.dumps(job, protocol=0)
    assert b"trajdist.cluster.job\nJob\n" in pickled_job
    assert b"trajdist.cli.outcome\nexit_status\n" in pickled_job
    assert set(vars(job)) == {
        "run_command",
        "arguments",
        "folder",
        "max_requeues",
        "allows_requeue",
    }
