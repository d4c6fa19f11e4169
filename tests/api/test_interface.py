"""The package's exports, the validation of arguments, and the agreement of the CLI with the API."""

import inspect
import re
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from typer.main import get_command

import trajdist
from tests.support import SMOKE_CONFIG_PATH, invoke_cli, run_process
from trajdist.cli import app

COMMANDS = get_command(app).commands
# The CLI parameters whose API counterparts have other names. --json only formats the output.
API_NAMES = {
    "settings": {"config", "overrides"},
    "command_line": {"command", "arguments", "options", "slurm"},
    "as_json": set(),
}
PYTHON_ONLY_PARAMETERS = {"callbacks"}


@pytest.mark.parametrize("name", trajdist.__all__)
def test_exported_name_resolves_and_is_documented(name):
    assert getattr(trajdist, name).__doc__
    assert name in dir(trajdist)


def test_every_lazy_name_is_exported_and_other_names_raise():
    lazy_names = {name for names in trajdist._LAZY_NAMES_BY_MODULE.values() for name in names}
    assert lazy_names | {"TrajdistError", "__version__"} == set(trajdist.__all__)
    assert not hasattr(trajdist, "trian")


@pytest.mark.parametrize("name", COMMANDS)
def test_cli_options_equal_the_function_parameters(name):
    parameters = inspect.signature(getattr(trajdist, name)).parameters
    expected_names = set()
    for option in COMMANDS[name].params:
        expected_names |= API_NAMES.get(option.name, {option.name})
        if option.name in API_NAMES:
            continue
        if option.param_type_name == "option":
            flag = "plugin" if option.name == "plugins" else option.name.replace("_", "-")
            assert option.opts == [f"--{flag}"]
        if not option.required and option.name != "contact_sheet":  # its default depends on --json
            assert str(option.default) == str(parameters[option.name].default), option.name
    assert set(parameters) - PYTHON_ONLY_PARAMETERS == expected_names


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("submit", "inspect")])
def test_command_passes_each_option_to_the_parameter_of_its_name(name, monkeypatch):
    signature = inspect.signature(getattr(trajdist, name))
    function = MagicMock()
    monkeypatch.setitem(vars(trajdist), name, function)
    command_function = inspect.unwrap(COMMANDS[name].callback)
    values = {option.name: Path(option.name) for option in COMMANDS[name].params}
    expected = dict(values)
    if "settings" in values:
        values["settings"] = ["config.yaml", "seed=1"]
        del expected["settings"]
        expected |= {"config": Path("config.yaml"), "overrides": ["seed=1"]}
    command_function(**values)
    assert (
        signature.bind(*function.call_args.args, **function.call_args.kwargs).arguments == expected
    )


@pytest.mark.parametrize("name", [*COMMANDS, "load"])
def test_documented_arguments_equal_the_function_parameters(name):
    function = getattr(trajdist, name)
    if section := re.search(r"Args:\n(.*?)\n\n", inspect.getdoc(function), re.DOTALL):
        documented_names = re.findall(r"^    \**(\w+):", section[1], re.MULTILINE)
        assert documented_names == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_help(name):
    assert all(parameter.help for parameter in COMMANDS[name].params)
    assert "Usage:" in invoke_cli(name, "--help")


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        (
            "evaluate",
            ["run"],
            {"split": "foo"},
            "split must be 'train' or 'val' or 'test' or 'all', but",
        ),
        ("evaluate", ["run"], {"report": "no"}, "report must be a boolean"),
        ("evaluate", [None], {}, "run must be a string or a path or a list.*got None"),
        (
            "pack",
            ["m.csv"],
            {"size": 3},
            "size must be an integer from 16 to 4096 or None, but got 3",
        ),
        ("pack", ["m.csv"], {"size": 64.5}, "size must be an integer"),
        ("pack", ["m.csv"], {"val": float("nan")}, "val must be a number from 0 to 1"),
        ("pack", ["m.csv"], {"test": True}, "test must be a number"),
        ("pack", ["m.csv"], {"label": ["a", 1]}, r"a list \(each item a string\)"),
        ("pack", ["m.csv"], {}, "--out is required"),
        ("pack", [{"patient": []}], {}, "manifest must be .* a DataFrame"),
        ("index", ["shards"], {"folds": 1}, "folds must be an integer from 2 to 100"),
        ("predict", ["run", []], {}, "inputs is empty"),
        ("load", ["run"], {"weights": "first"}, "weights must be 'best' or 'last'"),
        ("load", ["run"], {"device": "gpu"}, "device='gpu' is invalid"),
        ("train", [SMOKE_CONFIG_PATH, 3], {}, "overrides must be a dict"),
        (
            "train",
            [SMOKE_CONFIG_PATH, "data.path=."],
            {"callbacks": print},
            "instances of Callback",
        ),
    ],
)
def test_invalid_argument_raises_trajdist_error(name, arguments, options, message):
    with pytest.raises(trajdist.TrajdistError, match=message):
        getattr(trajdist, name)(*arguments, **options)


def test_os_error_is_raised_as_trajdist_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(trajdist.TrajdistError, match="Not a directory") as raised:
        trajdist.init(tmp_path / "file")
    assert isinstance(raised.value.__cause__, OSError)


@pytest.mark.slow
def test_import_registration_and_config_errors_do_not_import_torch():
    script = """
import sys, trajdist
assert not {"numpy", "pydantic", "typer"} & sys.modules.keys()
trajdist.register_encoder, trajdist.evaluate, trajdist.load
for function in (trajdist.train, trajdist.pretrain, trajdist.study):
    for overrides in ({"data.path": ".", "train.stpes": 1}, {"data.path": "absent"}):
        try:
            function(overrides=overrides)
        except trajdist.TrajdistError:
            print("rejected")
assert "torch" not in sys.modules
"""
    assert run_process(sys.executable, "-c", script).split() == ["rejected"] * 6
