"""Several cohorts in one run."""

import json
import shutil
from collections import Counter

import pytest
import torch

from tests.support import (
    build_smoke_config,
    copy_as_interrupted_run,
    flatten_weights,
    invoke_cli,
    pack_rows,
    read_training_metrics,
    train_in_process,
)
from trajdist.artifacts.provenance import read_image_provenance
from trajdist.cohort.reader import Cohort
from trajdist.data.loader import load_batches
from trajdist.data.planner import BatchPlanner
from trajdist.distributed.runtime import open_runtime
from trajdist.errors import TrajdistError
from trajdist.training.model_spec import build_model_spec
from trajdist.training.setup import open_training_data
from trajdist.training.train_module import TrainModule


def build_extra_override(*entries):
    return {"data.extra": json.dumps(entries)}


def test_each_cohort_fills_its_batch_fraction_and_has_its_own_epochs(mixture_overrides, cohort):
    config = build_smoke_config(cohort, overrides=mixture_overrides)
    training_data = open_training_data(config)
    sample_counts = Counter()
    for plan in BatchPlanner(training_data, config, 0, 1).plan_training_steps(range(24)):
        samples = [
            (training_data.cohorts.index(cohort_slice.cohort), patient)
            for cohort_slice in plan.cohort_slices
            for patient in set(cohort_slice.cohort.patient_indices[cohort_slice.selection.rows])
        ]
        assert Counter(index for index, _ in samples) == {0: 3, 1: 2, 2: 2, 3: 1}
        sample_counts.update(samples)
    # The cohorts have 8, 6, 4 and 3 patients. One patient of the third has no trajectory.
    patient_counts = Counter((index, count) for (index, _), count in sample_counts.items())
    assert patient_counts == {(0, 9): 8, (1, 8): 6, (2, 16): 3, (3, 8): 3}


def test_unpaired_cohorts_are_encoded_only_by_their_own_branch(mixture_overrides, cohort):
    serial_cohort = Cohort(json.loads(mixture_overrides["data.extra"])[1]["path"])
    overrides = {"data.use": "snapshots", "train.batch_size": 11, "train.micro_batch": 4}
    overrides |= build_extra_override(
        {"path": serial_cohort.location, "share": 3 / 11, "use": "trajectories"}
    )
    config = build_smoke_config(
        cohort, overrides=mixture_overrides | overrides | {"data.image_size": 32}
    )
    with open_runtime(config.train) as runtime:
        train_module = TrainModule(config, open_training_data(config), runtime)
    (batch,) = load_batches(
        train_module.planner.plan_training_steps, [0], config, torch.device("cpu")
    )
    batch = batch._replace(random_values=None)
    encoded_images = {"snapshot": set(), "temporal": set()}
    for name, images in encoded_images.items():
        getattr(train_module.objective.model, name).backbone.register_forward_pre_hook(
            lambda _, inputs, images=images: images.update(
                (255 * image).round().byte().numpy().tobytes() for image in inputs[0]
            )
        )

    terms = train_module.step(batch)

    def read_training_images(cohort, predicate):
        rows = cohort.get_patient_rows(cohort.get_split_patients("train"))
        return {cohort.read_images([row])[0].tobytes() for row in rows if predicate(row)}

    def is_in_trajectory(row):
        is_same_patient = serial_cohort.patient_indices == serial_cohort.patient_indices[row]
        last_labelled = serial_cohort.visit_indices[
            is_same_patient & (serial_cohort.labels[:, 0] >= 0)
        ].max()
        return is_same_patient.sum() > 1 and serial_cohort.visit_indices[row] <= last_labelled

    assert encoded_images == {
        "snapshot": read_training_images(train_module.cohort, lambda _: True),
        "temporal": read_training_images(serial_cohort, is_in_trajectory),
    }
    assert (terms["n_snapshots"], terms["m_trajectories"]) == (15, 3)


def test_mixed_run_records_all_checksums_and_resumes_with_a_moved_cohort(
    mixture_overrides, cohort, tmp_path
):
    overrides = mixture_overrides | {"train.steps": 4, "checkpoint.every": 2}
    config = build_smoke_config(cohort, tmp_path / "uninterrupted", overrides)
    reference_run = train_in_process(config)
    assert all(line["m_trajectories"] >= 2 for line in read_training_metrics(reference_run))
    sources = open_training_data(config).sources
    all_checksums = {checksum for source in sources for checksum in source.cohort.checksums}
    assert (
        set(read_image_provenance(reference_run / "seen.npz").training_checksums) == all_checksums
    )

    first_entry, *other_entries = json.loads(mixture_overrides["data.extra"])
    resumed_run = copy_as_interrupted_run(reference_run, tmp_path / "resumed")
    for change, message in [
        ({"share": 0.3}, "data.extra was"),
        ({"path": other_entries[0]["path"]}, "not the one"),
    ]:
        changed_overrides = overrides | build_extra_override(first_entry | change, *other_entries)
        with pytest.raises(TrajdistError, match=message):
            train_in_process(build_smoke_config(cohort, resumed_run, changed_overrides))
    moved_entry = first_entry | {
        "path": str(shutil.copytree(first_entry["path"], tmp_path / "moved"))
    }
    train_in_process(
        build_smoke_config(
            cohort, resumed_run, overrides | build_extra_override(moved_entry, *other_entries)
        )
    )
    assert torch.equal(flatten_weights(resumed_run), flatten_weights(reference_run))


def test_incompatible_cohorts_are_rejected(edge_case_cohort, cohort, tmp_path):
    overlapping_cohort = pack_rows(tmp_path / "leaky", [(row, 0, row % 3) for row in range(29)])
    for entry, message in [
        ({"path": cohort.location}, "(?s)--size 32.*its task is binary"),
        ({"path": overlapping_cohort.location}, "train on 4 val or test images of data.path"),
        ({"path": overlapping_cohort.location, "use": "trajectories"}, "no history"),
        ({"path": overlapping_cohort.location, "share": 0.99}, "leaves none for data.path"),
        ({"path": overlapping_cohort.location, "shar": 1}, "data.extra.0.shar"),
    ]:
        overrides = build_extra_override({"share": 0.5} | entry)
        with pytest.raises(TrajdistError, match=message):
            train_in_process(build_smoke_config(edge_case_cohort, tmp_path / "run", overrides))
    overrides = {"data.use": "trajectories"}
    with pytest.raises(TrajdistError, match="no cohort gives labelled snapshots"):
        train_in_process(build_smoke_config(edge_case_cohort, tmp_path / "run", overrides))


def test_cohorts_with_different_findings_are_incompatible(tmp_path):
    rows = [("p", 0, "a|b"), ("q", 0, "b")]
    main, other, renamed = (
        pack_rows(tmp_path / str(seed), rows, image_seed=seed, finding=finding)
        for seed, finding in enumerate(["a", "b", "b=A"])
    )
    overrides = {"train.steps": 1} | build_extra_override({"path": renamed.location, "share": 0.5})
    run = train_in_process(build_smoke_config(main, tmp_path / "run", overrides))
    overrides = build_extra_override({"path": other.location, "share": 0.5})
    with pytest.raises(TrajdistError, match=r"'b', but that of data\.path is the finding 'a'"):
        train_in_process(build_smoke_config(main, tmp_path / "rejected", overrides))
    with pytest.raises(TrajdistError, match="'b', but that of the model is the finding 'a'"):
        invoke_cli("evaluate", run, "--data", other.location, "--split", "train")


def test_median_gap_is_computed_from_cohorts_that_provide_trajectories(edge_case_cohort, tmp_path):
    serial_cohort = pack_rows(
        tmp_path, [(patient, day, "") for patient in range(5) for day in (0, 30, 120, 160)]
    )
    overrides = {"data.use": "snapshots"} | build_extra_override(
        {"path": serial_cohort.location, "share": 0.5}
    )
    config = build_smoke_config(edge_case_cohort, overrides=overrides)
    assert build_model_spec(config, open_training_data(config)).median_gap == 40
