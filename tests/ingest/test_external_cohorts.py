"""Cohorts for external validation: --test 1, early option errors, and matching class names."""

import re
import shlex

import numpy as np
import pytest

import trajdist
from tests.ingest.test_index_shards import build_sample, write_shard
from tests.support import build_image_table, build_smoke_config, invoke_cli, write_manifest
from trajdist.cohort.class_matching import align_class_order
from trajdist.cohort.compatibility import find_target_conflicts
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import TargetSpec
from trajdist.errors import TrajdistError
from trajdist.training.setup import open_training_data

pytestmark = pytest.mark.usefixtures("use_threads")


@pytest.fixture
def pack_labels(tmp_path):
    """Return a function that packs one patient for each label, with command-line options."""

    def pack(labels, *options):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        rows = [(patient, 0, label) for patient, label in enumerate(labels)]
        manifest = write_manifest(directory, rows, image_seed=int(directory.name))
        invoke_cli("pack", manifest, "--out", directory / "cohort", "--size", 16, *options)
        return Cohort(directory / "cohort")

    return pack


def test_test_1_makes_a_cohort_that_is_all_test(tmp_path):
    rows = [(patient, day, patient % 2, "train") for patient in range(4) for day in range(2)]
    manifest = write_manifest(tmp_path, rows, ("patient", "time", "label", "split"))
    (tmp_path / "scan0002.png").write_bytes((tmp_path / "scan0000.png").read_bytes())
    cohort = Cohort(trajdist.pack(manifest, tmp_path / "cohort", size=32, test=1))
    assert cohort.list_splits() == ["test"] and set(cohort.fold_indices) == {-1}
    summary = invoke_cli("inspect", cohort.location)
    assert "Every patient is in the test split" in summary and "fold" not in summary
    assert (tmp_path / "cohort/contact-sheet.png").exists()
    for overrides in ({}, {"data.fold": 0}):
        with pytest.raises(TrajdistError, match=r"all are in the test split.*as --data"):
            open_training_data(build_smoke_config(cohort, overrides=overrides))


def test_index_with_test_1_overrides_the_names_of_the_shards(tmp_path):
    write_shard(tmp_path / "train-0.tar", map(build_sample, range(3)))
    assert Cohort(trajdist.index(tmp_path, test=1)).list_splits() == ["test"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": 0.9}, "--val 0.15 and --test 0.9 must sum to less than 1"),
        ({"test": 1, "val": 0.1}, "give only --test 1"),
        ({"test": 1, "split": "label"}, "remove --split"),
        ({"test": 1, "test_list": "manifest.csv"}, "--test-list cannot be combined"),
        ({"test_list": "absent.txt"}, "does not exist"),
        ({"like": "absent"}, "absent"),
        ({"where": "label"}, "--where takes"),
        ({"follow_up": "time"}, "--follow-up requires"),
    ],
)
def test_pack_rejects_options_before_decoding(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trajdist.ingest.pack.open_pixel_cache", pytest.fail)
    manifest = write_manifest(tmp_path, [("p", 0, 0), ("q", 0, 1)])
    with pytest.raises(TrajdistError, match=message):
        trajdist.pack(manifest, "cohort", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": 0.5, "test": 0.5}, "must sum to less than 1"),
        ({"grades": "a,b", "task": "binary"}, "--grades requires --task ordinal"),
        ({"positive": "a", "task": "regression"}, "--positive requires two classes"),
        ({"label_name": " "}, "must not be empty"),
    ],
)
def test_index_rejects_options_before_reading_a_shard(tmp_path, options, message):
    (tmp_path / "part.tar").write_text("not a tar file")
    with pytest.raises(TrajdistError, match=f"(?s)cannot index.*{message}"):
        trajdist.index(tmp_path, **options)


@pytest.mark.parametrize(
    ("labels", "options", "target"),
    [
        (["survived", "died"], ["--positive", "died"], TargetSpec("binary", ["0", "1"])),
        (["0", "1"], [], TargetSpec("binary", ["still alive", "died"])),
        (["2", "1"], ["--positive", "1"], TargetSpec("binary", ["1", "2"])),
        (["a", "b", "x"], [], TargetSpec("multiclass", ["a", "b", "c"])),
        (["0", "1", "2"], ["--task", "ordinal"], TargetSpec("ordinal", ["low", "mid", "high"])),
    ],
)
def test_the_suggested_options_resolve_a_class_conflict(pack_labels, labels, options, target):
    cohort = pack_labels(labels, *options)
    align_class_order(cohort, target)
    (message,) = find_target_conflicts(cohort, target, "the model")
    suggested_options = shlex.split(re.search(r"pack it with (--map.*?)( \(|\. )", message)[1])
    cohort = pack_labels(labels, *suggested_options)
    assert not list(find_target_conflicts(cohort, target, "the model"))
    assert build_image_table(cohort)["label"].tolist() == target.classes


@pytest.mark.parametrize(
    ("labels", "options", "target", "expected_labels"),
    [
        (["No", "YES"], [], TargetSpec("binary", ["0", "1"]), [[0], [1]]),
        (
            ["Died", "Alive", ""],
            ["--positive", "alive"],
            TargetSpec("binary", ["alive", "died"]),
            [[1], [0], [np.nan]],
        ),
        (["a_b", "c", "d"], [], TargetSpec("multiclass", ["c", "d", "a b"]), [[2], [0], [1]]),
        (
            ["a|b", "c_d"],
            [],
            TargetSpec("multilabel", ["c d", "a", "b"]),
            [[0, 1, 1], [1, 0, 0]],
        ),
    ],
)
def test_spelling_and_order_are_accepted(pack_labels, labels, options, target, expected_labels):
    cohort = pack_labels(labels, *options)
    align_class_order(cohort, target)
    assert not list(find_target_conflicts(cohort, target, "the model"))
    patients = cohort.read_row_metadata(np.arange(len(labels)))["patient"]
    np.testing.assert_array_equal(cohort.labels[np.argsort(patients.to_numpy())], expected_labels)


@pytest.mark.parametrize("labels", [["a|b", "b"], ["a|b", "c|d"]], ids=["absent", "extra"])
def test_other_findings_get_an_error_that_names_like(pack_labels, labels):
    target = TargetSpec("multilabel", ["a", "b", "c"])
    (message,) = find_target_conflicts(pack_labels(labels), target, "the model")
    assert "--like RUN" in message and "--map" not in message


def test_extra_cohorts_take_the_class_order_of_the_main_cohort(pack_labels):
    options = ["--val", 0, "--test", 0, "--positive"]
    main_cohort = pack_labels(["alive", "died"], *options, "died")
    extra_cohort = pack_labels(["died", "died", "alive"], *options, "alive")
    overrides = {"data.extra": f"[{{path: {extra_cohort.location}, share: 0.5}}]"}
    training_data = open_training_data(build_smoke_config(main_cohort, overrides=overrides))
    assert sorted(training_data.cohorts[1].labels[:, 0]) == [0, 1, 1]
