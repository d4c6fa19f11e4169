"""The statistics that a `ModelSpec` takes from the training split."""

import numpy as np
import pytest

from tests.support import build_smoke_config, pack_rows, train_in_process
from trajdist.cohort.inputs import TabularInputs
from trajdist.errors import TrajdistError
from trajdist.training.initialization import build_initial_model
from trajdist.training.model_spec import build_model_spec, fit_input_scale
from trajdist.training.setup import resolve_training_data

pytestmark = pytest.mark.usefixtures("use_threads")


def build_default_spec(cohort):
    config = build_smoke_config(cohort)
    return build_model_spec(config, resolve_training_data(config, [cohort]))


def test_no_rare_category_or_exact_extreme_is_stored(tmp_path):
    surnames = ["Smith"] * 5 + ["Jones"] * 5 + ["Rarename"] * 2
    birth_days = [7001 + number**3 for number in range(12)]
    rows = [
        (patient, day, 2 + 9 * (patient % 2), surname, birth_day)
        for patient, (surname, birth_day) in enumerate(zip(surnames, birth_days, strict=True))
        for day in (0, 1, 3)
    ]
    columns = ("patient", "time", "icu", "surname", "born")
    pack_options = {
        "horizon": 2,
        "event_time": ["icu"],
        "static": ["surname", "born"],
        "image": "none",
    }
    cohort = pack_rows(tmp_path, rows, columns, 16, **pack_options)
    spec = build_default_spec(cohort)
    born, *categories = spec.histories.inputs
    assert (born.lowest, born.highest) == (np.mean(birth_days[:5]), np.mean(birth_days[-5:]))
    assert [(scale.name, scale.spread > 0) for scale in categories] == [
        ("surname=jones", True),
        ("surname=REDACTED", False),
        ("surname=smith", True),
    ]
    assert "rarename" not in spec.model_dump_json()

    names = [scale.name for scale in spec.histories.inputs]
    assert cohort.inputs.has_matching_names(names)
    aligned_inputs = cohort.inputs.align_columns(names, "cohort")
    np.testing.assert_equal(aligned_inputs.values, cohort.inputs.values * [1, 1, 0, 1])


@pytest.mark.parametrize(
    ("values", "patients", "bounds"),
    [
        (range(40), np.arange(40) // 10, (0, 0)),
        ([0] * 20 + [1] * 4, range(24), (0, 0)),
        ([0] * 20 + [1] * 5, range(25), (0, 1)),
        ([0] * 9 + [1] * 9 + [7, np.inf, np.nan], range(21), (0, 1)),
    ],
)
def test_bounds_describe_at_least_five_patients(values, patients, bounds):
    scale = fit_input_scale("x", np.array(values, np.float32), np.array(patients))
    assert (scale.lowest, scale.highest) == bounds
    assert bounds[0] <= scale.mean <= bounds[1]
    assert (scale.spread > 0) == (bounds[0] < bounds[1])


def test_more_unknown_categories_than_redacted_ones_are_rejected():
    inputs = TabularInputs(["sex=female", "sex=male"], np.eye(2), np.zeros((2, 2)))
    with pytest.raises(TrajdistError, match="the data has sex=female"):
        inputs.align_columns(["sex=f", "sex=m", "sex=REDACTED"], "cohort")


def test_a_train_split_with_one_class_is_rejected(tmp_path):
    columns = ("patient", "time", "label", "split")
    rows = [("p", 0, "no", "train"), ("q", 0, "no", "train"), ("r", 0, "yes", "test")]
    cohort = pack_rows(tmp_path / "main", rows, columns)
    with pytest.raises(TrajdistError, match="has the label 'no', and training needs two"):
        build_default_spec(cohort)

    extra_cohort = pack_rows(tmp_path / "extra", [("s", 0, "yes")], image_seed=1)
    config = build_smoke_config(
        cohort, overrides={"data.extra": f"[{{path: {extra_cohort.location}, share: 0.5}}]"}
    )
    spec = build_model_spec(config, resolve_training_data(config, [cohort, extra_cohort]))
    assert spec.classes == ["no", "yes"]


def test_init_temporal_keeps_its_inputs_when_other_categories_are_rare(tmp_path):
    columns = ("patient", "time", "icu", "ward")
    pack_options = {"horizon": 2, "event_time": ["icu"], "static": ["ward"], "image": "none"}
    cohorts = []
    for name, wards in {"first": "aaaaabbbbbc", "second": "aaaaabccccc"}.items():
        rows = [
            (f"{name}{patient}", day, 2 + 9 * (patient % 2), ward)
            for patient, ward in enumerate(wards)
            for day in (0, 1, 3)
        ]
        cohorts.append(pack_rows(tmp_path / name, rows, columns, 16, **pack_options))
    run = train_in_process(build_smoke_config(cohorts[0], tmp_path / "run", {"train.steps": 1}))
    config = build_smoke_config(cohorts[1], overrides={"init.temporal": run})
    training_data = resolve_training_data(config, cohorts[1:])
    fitted_inputs = build_model_spec(config, training_data).histories.inputs
    assert [scale.name for scale in fitted_inputs] == ["ward=a", "ward=REDACTED", "ward=c"]
    inputs = build_initial_model(config, training_data).spec.histories.inputs
    assert [scale.name for scale in inputs] == ["ward=a", "ward=b", "ward=REDACTED"]


def test_only_a_study_uses_one_patients_exact_times(tmp_path):
    rows = [(patient, day, 777, patient) for patient in (0, 1) for day in (0, 43)]
    columns = ("patient", "time", "end", "label")
    cohort = pack_rows(tmp_path, rows, columns, 16, task="survival", event_time=["end"])
    for is_for_study, expected in [(False, ([1000], 100)), (True, ([734, 777], 43))]:
        cohort.is_for_study = is_for_study
        spec = build_default_spec(cohort)
        assert (spec.fitted, spec.median_gap) == expected
