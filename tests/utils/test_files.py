"""Atomic writes by concurrent writers, and the check of an output path."""

import os
import sys
from subprocess import run

import numpy as np
import pandas as pd
import pytest

from trajdist.errors import TrajdistError
from trajdist.utils import files
from trajdist.utils.files import check_output_path, write_atomically, write_csv, write_text


def test_concurrent_writers_each_publish_a_complete_file(tmp_path):
    path = tmp_path / "result"
    with write_atomically(path) as temporary_path, temporary_path.open("w", buffering=1) as file:
        file.write("first, line 1\n")
        write_text(path, "second")
        assert path.read_text() == "second"
        file.write("first, line 2\n")
    assert path.read_text() == "first, line 1\nfirst, line 2\n"
    assert list(tmp_path.iterdir()) == [path]


def test_keep_existing_preserves_the_first_published_directory(tmp_path):
    path = tmp_path / "features"
    with write_atomically(path, keep_existing=True) as slow_path:
        slow_path.mkdir()
        (slow_path / "values").write_text("slow")
        with write_atomically(path, keep_existing=True) as fast_path:
            fast_path.mkdir()
            (fast_path / "values").write_text("fast")
        assert (slow_path / "values").read_text() == "slow"
    assert (path / "values").read_text() == "fast"
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(OSError, match=r"not empty|exists"), write_atomically(path) as third_path:
        third_path.mkdir()


@pytest.mark.parametrize("is_same_host", [True, False])
def test_temporary_directory_of_a_killed_writer_is_removed(tmp_path, monkeypatch, is_same_host):
    path = tmp_path / "result[1]"
    script = (
        "import os, pathlib, sys\n"
        "from trajdist.utils.files import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    run([sys.executable, "-c", script, path], check=True)
    (stale_directory,) = tmp_path.iterdir()
    assert stale_directory.stat().st_mode & 0o077 == 0
    if not is_same_host:
        monkeypatch.setattr(files.platform, "node", lambda: "another-host")
        write_text(path, "text")
        assert stale_directory.exists()
        os.utime(stale_directory, (0, 0))
    write_text(path, "text")
    assert list(tmp_path.iterdir()) == [path]


def test_overwrite_does_not_allow_a_symlink_to_an_input_or_a_directory(tmp_path):
    source, link = tmp_path / "source.csv", tmp_path / "link.csv"
    source.write_text("data")
    link.symlink_to(source)
    with pytest.raises(TrajdistError, match="one of the inputs"):
        check_output_path(link, lambda _: True, [source], overwrite=True)
    with pytest.raises(TrajdistError, match="not a regular file"):
        check_output_path(tmp_path, lambda _: True, overwrite=True)


def test_write_csv_preserves_floats_and_their_type(tmp_path):
    fractions = [0.1, 1 / 3, -2.5e-300, np.nan, np.inf]
    table = pd.DataFrame({"fraction": fractions, "whole": np.arange(5.0)})
    write_csv(tmp_path / "table.csv", table.assign(single=np.float32(0.1)))
    actual = pd.read_csv(tmp_path / "table.csv")
    pd.testing.assert_frame_equal(actual, table.assign(single=0.1), check_exact=True)
