import sys

import pytest

from tests.support import run_process


@pytest.mark.slow
def test_workers_do_not_rerun_a_script_without_a_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from trajdist.utils.parallel import open_process_pool\n"
        "print('started')\n"
        "with open_process_pool() as pool:\n"
        "    print(list(pool.map_items(abs, [-1, -2, -3], 1)))\n"
    )
    assert run_process(sys.executable, script) == "started\n[1, 2, 3]\n"
