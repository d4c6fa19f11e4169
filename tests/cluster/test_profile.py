"""The #SBATCH lines that a profile's GPU request and `sbatch` overrides produce."""

import shlex

import pytest

from tests.support import REPOSITORY_ROOT, invoke_cli
from trajdist.cluster.profile import load_profile
from trajdist.errors import TrajdistError

PROFILE_PATH = REPOSITORY_ROOT / "slurm/gpu.yaml"


@pytest.fixture
def render_script(tmp_path, monkeypatch):
    """`evaluate` gets one task per GPU, `predict` one GPU, and `inspect` none."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trajdist.api.submission._check_inputs", lambda *_: None)

    def render_command(*overrides, name="evaluate"):
        arguments = [name, "input", *["image.png"] * (name == "predict")]
        settings = [f"slurm.{override}" for override in overrides]
        return invoke_cli("submit", *arguments, *settings, "--profile", PROFILE_PATH, "--dry-run")

    return render_command


def parse_options(script):
    lines = [line for line in script.splitlines() if line.startswith("#SBATCH")]
    pairs = [shlex.split(line)[1].removeprefix("--").partition("=")[::2] for line in lines]
    assert len(dict(pairs)) == len(pairs), "sbatch would keep only the last of a repeated option"
    return dict(pairs)


def select_gpu_options(script):
    options = parse_options(script)
    return {name: value for name, value in options.items() if "gpu" in name or name == "gres"}


@pytest.mark.parametrize(
    ("override", "expected", "task_count"),
    [
        ("gpus_per_node=a100:2", {"gpus-per-node": "a100:2"}, 2),
        ("gpus_per_node=3090:2", {"gpus-per-node": "3090:2"}, 2),
        ("gpus_per_node=a100_3g.20gb:1", {"gpus-per-node": "a100_3g.20gb:1"}, 1),
        ("gpus_per_node=0", {}, 1),
        ("sbatch={gpus-per-node: 'a100:2'}", {"gpus-per-node": "a100:2"}, 2),
        ("sbatch={gpus_per_node: 1}", {"gpus-per-node": "1"}, 1),
        ("sbatch={gpus-per-node: false}", {}, 4),
        ("sbatch={gpus: 'h100:2'}", {"gpus": "h100:2"}, 2),
        ("sbatch={gres: gpu}", {"gres": "gpu:1"}, 1),
        ("sbatch={gres: 'gpu:2'}", {"gres": "gpu:2"}, 2),
        ("sbatch={gres: 'tmp:9G,gpu:v100:8'}", {"gres": "gpu:v100:8,tmp:9G"}, 8),
        ("sbatch={gres: 'tmp:9G'}", {"gres": "tmp:9G", "gpus-per-node": "4"}, 4),
    ],
)
def test_gpus_are_requested_once_with_one_task_each(render_script, override, expected, task_count):
    script = render_script(override)
    assert select_gpu_options(script) == expected
    assert parse_options(script)["ntasks-per-node"] == str(task_count)


@pytest.mark.parametrize(
    ("overrides", "one_gpu", "no_gpu"),
    [
        (["gpus_per_node=a100:4"], {"gpus-per-node": "a100:1"}, {}),
        (["sbatch={gpus-per-node: false}"], {}, {}),
        (
            ["sbatch={gres: 'gpu:a100:4,tmp:9G', nodes: 3, mem-per-gpu: 8G}"],
            {"gres": "gpu:a100:1,tmp:9G", "mem-per-gpu": "8G"},
            {"gres": "tmp:9G"},
        ),
        (["gpus_per_node=1", "sbatch={gpus-per-task: 1}"], {"gpus-per-task": "1"}, {}),
    ],
)
def test_single_task_commands_keep_the_gpu_type(render_script, overrides, one_gpu, no_gpu):
    for name, expected in [("predict", one_gpu), ("inspect", no_gpu)]:
        script = render_script(*overrides, name=name)
        assert select_gpu_options(script) == expected
        assert parse_options(script).items() >= {"nodes": "1", "ntasks-per-node": "1"}.items()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("{}", {"wckey": None, "requeue": "", "no-requeue": None}),
        ("{wckey: imaging}", {"wckey": "imaging"}),
        ("{wckey: false, mem: false, time: false}", {"wckey": None, "mem": None, "time": None}),
        ("{requeue: false}", {"requeue": None, "no-requeue": ""}),
        ("{no-requeue: true}", {"requeue": None, "no-requeue": ""}),
        ("{job-name: other, time: '2-00:00'}", {"job-name": "other", "time": "2-00:00"}),
        ("{mem-per-cpu: 4G}", {"mem-per-cpu": "4G", "mem": None}),
        ("{open_mode: truncate, nice: 0}", {"open-mode": "truncate", "nice": "0"}),
    ],
)
def test_overrides_replace_or_remove_options(render_script, overrides, expected):
    options = parse_options(render_script(f"sbatch={overrides}"))
    assert {name: options.get(name) for name in expected} == expected


def test_cpus_per_task_override_reaches_srun(render_script):
    script = render_script("sbatch={cpus-per-task: 1}")
    assert parse_options(script)["cpus-per-task"] == "1"
    assert "--cpus-per-task=1 " in script.partition("\nsrun ")[2]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("gpus_per_node=a100", "expected COUNT or TYPE:COUNT"),
        ("gpus_per_node=-1", "expected COUNT or TYPE:COUNT"),
        ("sbatch={gpus-per-node: 3090:4}", "Quote a numeric type"),
        ("sbatch={gres: 'gpu:a:b:c'}", r"expected gpu\[:TYPE\]"),
        ("sbatch={gres: 'gpu:2', gpus-per-node: 2}", "requested more than once"),
        ("sbatch={ntasks-per-node: 2}", "one task per GPU"),
        ("tasks_per_node=2", "one task per GPU"),
        ("sbatch={gpus: 8, nodes: 2}", "unequal numbers of GPUs"),
        ("sbatch={gpus-per-task: 1}", "hides the other tasks' GPUs"),
        ("sbatch={output: log}", "output is not supported"),
        ("sbatch={part: gpu}", "abbreviates partition"),
        ("sbatch={mail-type: END, mail_type: ALL}", "mail-type is set twice"),
        ("sbatch={requeue: true, no-requeue: true}", "requeue is set twice"),
        ("sbatch={requeue: never}", "true or false"),
        ("sbatch={signal: false}", "not removed"),
        ("sbatch={gres: true}", "needs a value"),
        ("sbatch={cpus-per-task: 0}", "positive integer"),
    ],
)
def test_options_that_cannot_take_effect_are_rejected(override, expected):
    with pytest.raises(TrajdistError, match=expected):
        load_profile(PROFILE_PATH, [override])
