import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import REPOSITORY_ROOT, SMOKE_CONFIG_PATH
from trajdist.config.loading import (
    CONFIG_READER,
    find_result_affecting_changes,
    load_config,
    to_yaml,
)
from trajdist.config.schema import HARDWARE_KEYS
from trajdist.errors import TrajdistError


@pytest.fixture
def load_text(tmp_path):
    def load_config_text(text, *overrides, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding=encoding)
        return load_config(tmp_path / "config.yaml", ["data.path=cohort", *overrides])

    return load_config_text


def test_arguments_override_the_file_and_keep_its_other_keys(load_text):
    config = load_text("train: {lr: 1e-2, batch_size: 4}", "train.lr=3e-5", "align.method=none")
    assert (config.train.lr, config.train.batch_size, config.align.method) == (3e-5, 4, "none")


def test_steps_or_epochs_in_arguments_replace_both_in_the_file(load_text):
    assert load_text("train: {epochs: 3}").train.compute_total_steps(steps_per_epoch=10) == 30
    assert load_text("train: {epochs: 3}", "train.steps=5").train.compute_total_steps(10) == 5
    assert load_text("train: {steps: 5}", "train.epochs=2").train.compute_total_steps(10) == 20


@pytest.mark.parametrize("name", ["007", "no", "a: b", "x=1"])
def test_path_arguments_are_not_parsed_as_yaml(load_text, name):
    assert load_text("{}", f"out={name}").out.name == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf_are_accepted(load_text, encoding):
    assert load_text("seed: 3\r\ntrain:\r\n", encoding=encoding).seed == 3


def test_the_resolved_config_round_trips_through_yaml(load_text):
    config = load_text("{}", "snapshot.options={depth: 2}", "train.class_weights=[1, 3]")
    assert load_text(to_yaml(config)) == config


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("{}", ["train.batchsize=4"], "did you mean train.batch_size"),
        ("{}", ["lr=4"], "did you mean train.lr"),
        ("trian: {lr: 1}", [], "trian.lr .did you mean train.lr"),
        ("{}", ["train.batch_size=0"], "train.batch_size=0: .*greater than 0"),
        ("{}", ["train.lr=nan"], "train.lr=nan"),
        ("{}", ["train.precision=fp16"], "'auto', 'fp32' or 'bf16'"),
        ("{}", ["train.steps=1", "train.epochs=1"], "not both"),
        ("{}", ["align.dim=100"], "multiple of temporal.heads"),
        ("{}", ["train.lr"], "key=value"),
        ("train: {lr: 1}\ntrain: {steps: 2}", [], "line 2 repeats the key train"),
        ("train: [", [], "not valid YAML"),
        ("- 1", [], "must contain settings"),
        ("", [], "must contain settings"),
    ],
)
def test_errors_name_the_invalid_setting(load_text, text, overrides, message):
    with pytest.raises(TrajdistError, match=message):
        load_text(text, *overrides)


def test_hardware_keys_are_not_result_affecting_changes(load_text):
    changed = load_text("{}", "train.micro_batch=2", "data.workers=3", "train.lr=0.5")
    assert find_result_affecting_changes(load_text("{}"), changed) == [
        "train.lr was 0.0003 and is now 0.5"
    ]
    assert set(CONFIG_READER.dotted_keys) >= HARDWARE_KEYS


def test_the_docs_list_every_key():
    page = (REPOSITORY_ROOT / "docs/configuration.md").read_text()
    assert set(CONFIG_READER.dotted_keys) <= set(re.findall(r"`([\w.]+)`", page))


def build_nested_aliases(template):
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, 13):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} {template.format(aliases)}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param("2020-13-45", "seed=2020-13-45: .*valid integer", id="date"),
        pytest.param("[" * 5000 + "]" * 5000, "more than 20 levels", id="nesting"),
        pytest.param("&a [*a]", "more than 20 levels", id="cycle"),
        pytest.param("0x" + "f" * 5000, "over 100 digits", id="integer"),
        pytest.param("x" * 100_001, "limit of 100,000 characters", id="length"),
        pytest.param(f"[&a {'x' * 9000}{', *a' * 20}]", "100,000 characters", id="aliased-text"),
        ("0x_", "not a valid .*int"),
        ("!!bool maybe", "not a valid .*bool"),
        ("!!set [1]", "tagged as a mapping"),
        ("{[1]: 2}", "a mapping as a key"),
        ("{a: 1, a: 2}", "repeats the key a"),
        ('"\\UFFFFFFFF"', "not valid YAML|cannot read the value of seed"),
    ],
)
def test_bad_yaml_is_rejected_in_files_and_in_arguments(load_text, value, message):
    with pytest.raises(TrajdistError, match=message):
        load_text(f"seed: {value}")
    with pytest.raises(TrajdistError, match=message):
        load_text("{}", f"seed={value}")


@pytest.mark.parametrize("template", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_exponential_aliases_are_rejected(load_text, template):
    with pytest.raises(TrajdistError, match="limit of 10,000 values"):
        load_text(build_nested_aliases(template))


def test_aliases_merges_and_date_like_paths_are_read(load_text):
    config = load_text(
        "out: 2024-01-31\nsnapshot: &a {pretrained: no}\ntemporal: {<<: *a, heads: 2}"
    )
    assert config.out.name == "2024-01-31"
    assert (config.temporal.pretrained, config.temporal.heads) == (False, 2)


def test_an_unknown_home_directory_is_named(load_text):
    with pytest.raises(TrajdistError, match="cannot resolve the path in out"):
        load_text("out: ~no-such-user/run")


@pytest.mark.parametrize("section", ["snapshot", "temporal", "align"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"a": 1, "b": {"c": 2, "d": 3}}),
        (["options.a=5"], {"a": 5, "b": {"c": 2, "d": 3}}),
        (["options.b.c=5", "options.e.f=6"], {"a": 1, "b": {"c": 5, "d": 3}, "e": {"f": 6}}),
        (["options.b={e: 5}"], {"a": 1, "b": {"e": 5}}),
        (["options={e: 5}"], {"e": 5}),
        (["options.a=5", "options={}"], {"a": 5}),
    ],
)
def test_dotted_keys_merge_into_options(load_text, section, overrides, expected):
    text = f"{section}: {{options.b.d: 3, options: {{a: 1, b: {{c: 2}}}}}}"
    config = load_text(text, *(f"{section}.{override}" for override in overrides))
    assert getattr(config, section).options == expected


def test_setting_an_option_does_not_modify_its_yaml_alias(load_text):
    config = load_text(
        "snapshot: &a {options: {b: {c: 1}}}\ntemporal: *a", "snapshot.options.b.c=2"
    )
    assert (config.snapshot.options, config.temporal.options) == ({"b": {"c": 2}}, {"b": {"c": 1}})


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("snapshot.options.a.b", "the parent of b is 1, not a mapping"),
        ("snapshot.options.", "has an empty name"),
        ("snapshot.options" + ".b" * 2000, "over 20 levels"),
        ("snapshot.option.a", "did you mean"),
    ],
    ids=["scalar", "empty", "deep", "misspelled"],
)
def test_invalid_option_keys_are_rejected(load_text, key, message):
    with pytest.raises(TrajdistError, match=message):
        load_text("snapshot.options.a: 1", f"{key}=2")


def test_mapping_overrides_equal_the_same_arguments():
    overrides = {
        "data": {"path": Path("cohort"), "extra": ({"path": Path("other"), "share": 0.5},)},
        "out": Path("007"),
        "plugins": [Path("plugin.py")],
        "train.epochs": np.int64(2),
        "snapshot.options.sizes": (1, 2),
    }
    arguments = ["data.path=cohort", "data.extra=[{path: other, share: 0.5}]", "out=007"]
    arguments += ["plugins=plugin.py", "train.epochs=2", "snapshot.options.sizes=[1, 2]"]
    actual = load_config(str(SMOKE_CONFIG_PATH), overrides)
    assert actual == load_config(SMOKE_CONFIG_PATH, arguments)
    assert (actual.train.steps, actual.snapshot.options["depth"]) == (None, 2)


@pytest.mark.parametrize(("key", "value"), [("lr", 4), ("train.batch_size", 0), ("align.dim", 100)])
def test_mapping_overrides_raise_the_same_errors_as_arguments(key, value):
    with pytest.raises(TrajdistError) as expected:
        load_config(None, ["data.path=cohort", f"{key}={value}"])
    with pytest.raises(TrajdistError, match=re.escape(str(expected.value))):
        load_config(None, {"data.path": "cohort", key: value})


def test_a_value_that_yaml_cannot_store_is_rejected():
    with pytest.raises(TrajdistError, match=r"snapshot\.options\.layer=.* cannot be stored"):
        load_config(None, {"data.path": "cohort", "snapshot": {"options": {"layer": object}}})
