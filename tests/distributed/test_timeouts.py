"""Which waits between ranks are limited by train.timeout_minutes, on two real ranks."""

import json
import sys

import pytest

from tests.support import REPOSITORY_ROOT, find_free_port, run_forked_process

pytestmark = pytest.mark.slow

TIMEOUT_MINUTES = 2


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("timeouts")
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    script = REPOSITORY_ROOT / "tests/distributed/timeout_ranks.py"
    run_forked_process(
        sys.executable,
        script,
        output_directory,
        TIMEOUT_MINUTES,
        env=address,
    )
    return [json.loads((output_directory / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_every_zero_process_group_uses_the_configured_timeout(rank_results):
    for results in rank_results:
        timeouts = results["zero_timeouts"]
        assert timeouts["gradient_group"] == 60 * TIMEOUT_MINUTES
        assert set(timeouts["all_groups"]) == {60 * TIMEOUT_MINUTES}


def test_scoring_ranks_enter_no_collective_until_the_main_rank_finishes(rank_results):
    assert [results["scoring_barriers"] for results in rank_results] == [[True], [True]]
