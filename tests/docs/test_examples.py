"""Runs the manual's examples as written, against a wheel that is installed outside the checkout."""

import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from tests.support import CPU_ONLY_ENVIRONMENT, REPOSITORY_ROOT, run_process

pytestmark = pytest.mark.slow


def read_code_blocks(page_name, language):
    page = (REPOSITORY_ROOT / "docs" / page_name).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks


def list_package_files(package_directory):
    paths = [*package_directory.rglob("*.py"), *package_directory.rglob("*.html")]
    return {path.relative_to(package_directory) for path in paths}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def run_script(wheel_site_directory, project_directory):
    """A function that runs a shell script in the project, and returns its output."""
    search_path = [wheel_site_directory / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    environment = CPU_ONLY_ENVIRONMENT | {
        "PYTHONPATH": str(wheel_site_directory),
        "PATH": os.pathsep.join(map(str, search_path)),
    }
    return partial(run_process, "bash", "-ec", env=environment, cwd=project_directory)


@pytest.fixture(scope="module")
def tutorial_output(run_script):
    return run_script("".join(read_code_blocks("tutorial.md", "sh")))


def test_wheel_contains_the_whole_package(wheel_site_directory, run_script):
    installed_package = wheel_site_directory / "trajdist"
    assert list_package_files(installed_package) == list_package_files(REPOSITORY_ROOT / "trajdist")
    imported_path = run_script("python -c 'import trajdist; print(trajdist.__file__)'")
    assert Path(imported_path.strip()).parent == installed_package


def test_tutorial_trains_a_model_that_beats_chance(tutorial_output, project_directory):
    results = json.loads((project_directory / "runs/tutorial/eval/test/metrics.json").read_text())
    assert results["all"]["auroc"] > 0.75, tutorial_output
    assert (project_directory / "runs/tutorial/eval/test/report.html").is_file()
    assert (project_directory / "cohorts/tutorial/contact-sheet.png").is_file()
    predictions = pd.read_csv(project_directory / "predictions.csv")
    assert len(predictions) == len(list(project_directory.glob("scans/images/00000-*.png")))


def test_python_examples_run_as_a_plain_script(run_script, project_directory):
    checks = """
assert len(results.predictions) == results.metrics["all"]["labelled"]
assert embeddings.shape == (3, 32) and np.allclose(embeddings, embeddings[0], atol=1e-6)
assert abs(probability - probabilities[2, 1]) < 1e-6
assert module.branch.projection.weight.grad.any()
"""
    script = "".join(read_code_blocks("python-api.md", "python")) + checks
    (project_directory / "example.py").write_text(script)
    assert "torch.Size([2, 32]) torch.Size([2, 2])" in run_script(
        "trajdist init; python example.py"
    )


@pytest.mark.usefixtures("tutorial_output")
def test_plugin_trains_on_two_ranks_and_is_imported_only_on_request(run_script, project_directory):
    plugin, task, objective, _ = read_code_blocks("extending.md", "python")
    log_import = "open('imports.log', 'a').write('imported\\n')\n"
    (project_directory / "my_plugin.py").write_text(plugin + task + objective + log_import)
    (config,) = read_code_blocks("extending.md", "yaml")
    (project_directory / "plugin.yaml").write_text(f"{config}task: focal\nobjective: logit_penalty")

    output = run_script("".join(read_code_blocks("extending.md", "sh")))
    assert "2 × cpu, ddp" in output
    assert output.count("AUROC after step 20") == 1
    first_step, *_ = (project_directory / "runs/plugin/metrics.jsonl").read_text().splitlines()
    assert json.loads(first_step)["mmd"] > 0 and json.loads(first_step)["penalty"] > 0
    assert (project_directory / "runs/plugin/eval/test/metrics.json").is_file()

    (project_directory / "imports.log").unlink()
    script = """
import pytest, trajdist
for open_run in (trajdist.load, trajdist.evaluate):
    with pytest.raises(trajdist.TrajdistError, match="--plugin my_plugin"):
        open_run("runs/plugin")
"""
    run_script(f"python -c '{script}'")
    assert not (project_directory / "imports.log").exists()
