"""`init`, in a checkout. tests/cli/test_commands.py runs it from a wheel."""

import os

import trajdist
from tests.support import REPOSITORY_ROOT, invoke_cli, read_files


def test_init_writes_both_directories_with_executable_scripts(tmp_path):
    result = trajdist.init(tmp_path / "project")
    for name in ("configs", "slurm"):
        assert read_files(tmp_path / "project" / name) == read_files(REPOSITORY_ROOT / name)
    assert tmp_path / "project/configs/examples/study.yaml" in result.written
    executable_names = {path.name for path in result.written if os.access(path, os.X_OK)}
    assert executable_names == {"accelerate.sbatch", "local-cluster.sh"}


def test_init_restores_missing_files_and_keeps_modified_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trajdist.init()
    (tmp_path / "configs/base.yaml").write_text("seed: 1\n")
    (tmp_path / "slurm/gpu.yaml").unlink()

    assert invoke_cli("init").splitlines() == [
        "Kept configs/base.yaml, which differs from the template.",
        "Files written to configs and slurm: 1",
    ]
    assert (tmp_path / "configs/base.yaml").read_text() == "seed: 1\n"
    assert (tmp_path / "slurm/gpu.yaml").exists()
