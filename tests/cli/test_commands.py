"""The commands' output and exit statuses, in a checkout and from an installed wheel."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import trajdist
from tests.support import (
    REPOSITORY_ROOT,
    SMOKE_CONFIG_PATH,
    TRAJDIST_COMMAND,
    invoke_cli,
    read_files,
    run_process,
)


def test_pack_applies_its_options_and_inspect_reports_the_counts(manifest, tmp_path):
    table_text = manifest.read_text().replace("patient,time,image,label", "Who,When,File,ICU")
    (tmp_path / "renamed.csv").write_text(table_text)
    columns = ["--patient", "who", "--time", "when", "--image", "file", "--label", "icu"]
    options = ["--images", manifest.parent, "--size", 24, "--test", 0.25]
    cohort_path = tmp_path / "cohort"
    output = invoke_cli("pack", tmp_path / "renamed.csv", *columns, *options, "--out", cohort_path)
    assert "the positive class is '1'" in output

    summary = json.loads(invoke_cli("inspect", cohort_path, "--json"))
    row_count = len(table_text.splitlines()) - 1
    counts = [summary[key] for key in ("patients", "visits", "images", "size")]
    assert counts == [40, row_count, row_count, 24]
    patient_counts = {name: split["patients"] for name, split in summary["splits"].items()}
    assert patient_counts == {"train": 24, "val": 6, "test": 10}
    assert not (cohort_path / "contact-sheet.png").exists()


def test_predict_prints_the_table_only_without_out(finished_run, manifest, tmp_path):
    image_path = next(manifest.parent.rglob("*.png"))
    expected = trajdist.predict(finished_run, image_path).to_string(index=False)
    assert invoke_cli("predict", finished_run, image_path) == expected + "\n"
    output = invoke_cli("predict", finished_run, image_path, "--out", tmp_path / "table.csv")
    assert expected not in output


def test_version_option_prints_the_package_version():
    assert invoke_cli("--version") == f"trajdist {trajdist.__version__}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.yaml"], "no config file absent.yaml"),
        (["train", SMOKE_CONFIG_PATH, "data.path=.", "train.stpes=1"], "did you mean train.steps"),
        (["train", SMOKE_CONFIG_PATH, "data.path=absent"], "no cohort"),
        (["train", SMOKE_CONFIG_PATH], "data.path is required"),
        (["inspect", "absent"], "absent is not a cohort"),
    ],
)
def test_user_error_exits_with_a_short_message(tmp_path, arguments, message):
    output = run_process(*TRAJDIST_COMMAND, *arguments, expect_success=False, cwd=tmp_path)
    assert output.startswith("error: ")
    assert message in output
    assert len(output.splitlines()) <= 2


@pytest.mark.slow
def test_stop_signal_does_not_interrupt_an_error_message(tmp_path):
    script = (
        "import signal, sys\n"
        "from trajdist.cli import main\n"
        "write = sys.stderr.write\n"
        "sys.stderr.write = lambda text: signal.raise_signal(signal.SIGTERM) or write(text)\n"
        "main()"
    )
    output = run_process(
        sys.executable, "-c", script, "train", "absent.yaml", expect_success=False, cwd=tmp_path
    )
    assert output.startswith("error: ")
    assert len(output.splitlines()) == 1


@pytest.mark.slow
def test_help_does_not_import_torch():
    output = run_process(sys.executable, "-X", "importtime", "-m", "trajdist", "--help")
    assert "evaluate" in output
    assert "torch" not in output


@pytest.mark.slow
def test_progress_is_drawn_as_a_bar_in_a_terminal():
    script = (
        "from trajdist.utils.progress import ProgressReporter\n"
        "with ProgressReporter('step', 4) as progress: progress.update_progress(2, 'loss 0.5')"
    )
    reader_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-c", script]
    subprocess.run(command, stdout=terminal_fd, env={"TERM": "xterm"}, check=True)
    os.close(terminal_fd)
    output = b""
    with suppress(OSError):  # Linux reports the end of a pseudoterminal's output as EIO
        while data := os.read(reader_fd, 4096):
            output += data
    assert all(text in output.decode() for text in ("━", "2/4", "loss 0.5  ETA 0:00:"))


@pytest.fixture(scope="module")
def wheel_environment(wheel_site_directory):
    return {"PYTHONPATH": str(wheel_site_directory)}


@pytest.mark.slow
def test_init_writes_every_template_from_a_wheel(wheel_environment, tmp_path):
    run_process(*TRAJDIST_COMMAND, "init", cwd=tmp_path, env=wheel_environment)
    for name in ("configs", "slurm"):
        assert read_files(tmp_path / name) == read_files(REPOSITORY_ROOT / name)
    assert os.access(tmp_path / "slurm/local-cluster.sh", os.X_OK)


@pytest.mark.slow
def test_demo_learns_from_a_wheel_outside_the_checkout(wheel_environment, tmp_path):
    output = run_process(*TRAJDIST_COMMAND, "demo", cwd=tmp_path, env=wheel_environment)

    metrics = json.loads((tmp_path / "trajdist-demo/run/eval/test/metrics.json").read_text())
    assert metrics["all"]["auroc"] >= 0.85
    assert f"{metrics['all']['auroc']:.3f}" in output
    assert "tensorboard --logdir trajdist-demo/run/tensorboard" in output
