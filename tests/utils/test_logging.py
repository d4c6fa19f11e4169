"""The default console handler, the log level, and handlers that an application adds."""

import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from logging.handlers import BufferingHandler
from subprocess import run
from uuid import uuid4

import pytest

from trajdist.utils.logging import ConsoleHandler, get_logger

LEVEL_NAMES = ["DEBUG", "INFO", "WARNING", "ERROR"]


@pytest.fixture
def package_name(monkeypatch):
    """Replace the `trajdist` logger, which imports have already configured, with a new one."""
    name = f"package_{uuid4().hex}"
    monkeypatch.setattr("trajdist.utils.logging.ROOT_LOGGER_NAME", name)
    monkeypatch.delenv("TRAJDIST_LOG_LEVEL", raising=False)
    monkeypatch.delenv("RANK", raising=False)
    return name


def log_at_every_level(logger):
    for level_name in LEVEL_NAMES:
        logger.log(logging.getLevelNamesMapping()[level_name], "%s message", level_name)


def add_buffering_handler(logger_name):
    handler = BufferingHandler(capacity=100)
    logging.getLogger(logger_name).addHandler(handler)
    return handler


@pytest.mark.parametrize("rank", [None, "0"])
def test_info_goes_to_stdout_and_higher_levels_to_stderr(package_name, monkeypatch, capsys, rank):
    if rank:
        monkeypatch.setenv("RANK", rank)
    log_at_every_level(get_logger(f"{package_name}.module"))
    assert capsys.readouterr() == (
        "INFO message\n",
        "warning: WARNING message\nerror: ERROR message\n",
    )


def test_nonzero_rank_omits_info_and_prefixes_other_levels(package_name, monkeypatch, capsys):
    monkeypatch.setenv("TRAJDIST_LOG_LEVEL", "DEBUG")
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    log_at_every_level(get_logger(f"{package_name}.module"))
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines() == [
        "debug on rank 3: DEBUG message",
        "warning on rank 3: WARNING message",
        "error on rank 3: ERROR message",
    ]


def test_inherited_rank_without_a_process_group_keeps_info(package_name, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "3")
    get_logger(f"{package_name}.module").info("Skipped 2 rows")
    assert capsys.readouterr().out == "Skipped 2 rows\n"


def test_record_has_the_rank_at_the_time_of_the_call(package_name, monkeypatch):
    handler = add_buffering_handler(package_name)
    logger = get_logger(f"{package_name}.module")
    logger.info("message")
    monkeypatch.setenv("RANK", "2")
    logger.info("message")
    assert [record.rank for record in handler.buffer] == [0, 2]


@pytest.mark.parametrize(
    ("value", "expected_level_names"),
    [
        ("DEBUG", LEVEL_NAMES),
        ("warning", ["WARNING", "ERROR"]),
        ("Error", ["ERROR"]),
        ("", ["INFO", "WARNING", "ERROR"]),
        ("invalid", ["INFO", "WARNING", "ERROR"]),
    ],
)
def test_environment_variable_sets_the_level(
    package_name, monkeypatch, value, expected_level_names
):
    monkeypatch.setenv("TRAJDIST_LOG_LEVEL", value)
    handler = add_buffering_handler(package_name)
    log_at_every_level(get_logger(f"{package_name}.module"))
    assert [record.levelname for record in handler.buffer] == expected_level_names


def test_application_level_overrides_the_environment_variable(package_name, monkeypatch, capsys):
    monkeypatch.setenv("TRAJDIST_LOG_LEVEL", "DEBUG")
    logging.getLogger(package_name).setLevel(logging.ERROR)
    log_at_every_level(get_logger(f"{package_name}.module"))
    assert capsys.readouterr() == ("", "error: ERROR message\n")


def test_existing_application_handler_replaces_the_console_handler(package_name, capsys):
    handler = add_buffering_handler(package_name)
    get_logger(f"{package_name}.module").warning("message")
    assert [record.getMessage() for record in handler.buffer] == ["message"]
    assert capsys.readouterr() == ("", "")
    assert logging.getLogger(package_name).propagate


def test_later_application_handler_supplements_the_console_handler(package_name, capsys):
    logger = get_logger(f"{package_name}.module")
    handler = add_buffering_handler(package_name)
    logger.info("message")
    assert [record.getMessage() for record in handler.buffer] == ["message"]
    assert capsys.readouterr() == ("message\n", "")


def test_repeated_calls_add_one_handler_and_one_filter(package_name):
    loggers = [get_logger(f"{package_name}.{name}") for name in ("first", "first", "second")]
    assert list(map(type, logging.getLogger(package_name).handlers)) == [ConsoleHandler]
    assert [len(logger.filters) for logger in loggers] == [1, 1, 1]


def test_console_handler_follows_redirected_streams(package_name):
    logger = get_logger(f"{package_name}.module")
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        logger.info("progress")
        logger.warning("problem")
    assert (stdout.getvalue(), stderr.getvalue()) == ("progress\n", "warning: problem\n")


def test_basic_config_does_not_duplicate_messages(monkeypatch):
    monkeypatch.delenv("TRAJDIST_LOG_LEVEL", raising=False)
    monkeypatch.delenv("RANK", raising=False)
    script = (
        "import logging; logging.basicConfig(level=logging.INFO)\n"
        "from trajdist.utils.logging import get_logger\n"
        "get_logger('trajdist.module').info('message')"
    )
    result = run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("message\n", "")
