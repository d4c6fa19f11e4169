"""The parsing of a sweep's grid and the ranking of its trials, neither of which trains."""

import pytest

from tests.support import SMOKE_CONFIG_PATH
from trajdist.config.loading import load_config
from trajdist.errors import TrajdistError
from trajdist.experiments.sweep.directory import SweepDirectory, Trial
from trajdist.experiments.sweep.grid import load_grid
from trajdist.experiments.sweep.results import compute_sweep_results, format_summary
from trajdist.experiments.sweep.trials import TrialOutcome


def parse_grid(*overrides):
    return load_grid(SMOKE_CONFIG_PATH, ["data.path=cohort", *overrides])


@pytest.mark.parametrize(
    ("override", "expected_values"),
    [
        ("temporal.dilations=[1,2]", None),
        ("temporal.dilations=[[1],[1,2]]", [[1], [1, 2]]),
        ("plugins=[a,b]", None),
        ("snapshot.mean=[0.4,0.5,0.6]", None),
        ("train.freeze=[]", None),
        ("train.freeze=[[],[temporal.backbone]]", [[], ["temporal.backbone"]]),
        ("train.class_weights=[1,3]", None),
        ("train.class_weights=[balanced,null]", ["balanced", None]),
        ("data.extra=[{path: other, share: 0.5}]", None),
        ("snapshot.options={depths: [1,2]}", None),
        ("snapshot.options.depth=[1,2]", [1, 2]),
        ("snapshot.options.depths=[[1,2]]", [[1, 2]]),
        ("init.snapshot=[runs/a,007,null]", ["runs/a", "007", None]),
        ("init.snapshot=runs/[a]", None),
    ],
)
def test_a_list_is_an_axis_unless_it_is_the_value_of_a_list_key(override, expected_values):
    grid = parse_grid("seed=[0]", override)
    assert grid.axes.get(override.partition("=")[0]) == expected_values
    assert len(grid.build_configs()) == len(expected_values or [None])


def test_each_point_has_the_config_of_train_also_in_another_process(tmp_path):
    """`align.order` defaults by `align.method`, and `train.epochs` replaces the file's steps."""
    axes = {
        "align.method": ["linear", "paired"],
        "train.epochs": [2],
        "snapshot.options.init_values": [1e-5],
        "init.temporal": ["runs/a, b: 'c'"],
    }
    grid = load_grid(SMOKE_CONFIG_PATH, {"data.path": "cohort", **axes})
    fixed_values = {"data.path": "cohort"} | {key: values[0] for key, values in axes.items()}
    expected = [
        load_config(SMOKE_CONFIG_PATH, fixed_values | {"align.method": method})
        for method in axes["align.method"]
    ]
    assert [config.align.order for config in expected] == [0, 1]
    assert grid.build_configs() == expected
    (tmp_path / "base.yaml").write_text(grid.format_base_settings())
    worker_grid = load_grid(tmp_path / "base.yaml", grid.format_axis_arguments())
    assert worker_grid.build_configs() == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lr=1e-4"], "needs an override with a list"),
        (["temporal.dilations=[1,2]"], "give a list of lists"),
        (["train.lr=[]"], "has no values"),
        (["train.lr=[1e-4,0.0001]"], "the point train.lr=0.0001 twice"),
        (["train.lr=[1e-4,-1]"], "train.lr=-1: Input should be greater than 0"),
        (["train.rl=[1,2]"], "did you mean train.lr"),
        (["align.dim=[32,36]", "temporal.heads=[4,8]"], "multiple of temporal.heads"),
        (["data.path=[a,b]"], "data.path changes the validation patients"),
        (["validation.metric=[auroc,brier]"], "would not be comparable"),
        (["out=[a,b]"], "out does not affect the validation score"),
        (["plugins=[[a],[b]]"], "plugins does not affect"),
        (["init.snapshot=[a,[b]"], "cannot read the value of init.snapshot"),
        ([f"seed={list(range(129))}", "train.ema=[0,0.9]"], "258 points, and the limit is 256"),
    ],
)
def test_invalid_grid_is_rejected(overrides, message):
    with pytest.raises(TrajdistError, match=message):
        parse_grid(*overrides).build_configs()


def test_trial_names_are_distinct_and_stay_inside_the_directory(tmp_path):
    grid = parse_grid("init.snapshot=[a/run,b/run,c/RUN,'$(x) y']", "align.options.k=['../..']")
    directory = SweepDirectory(tmp_path)
    index = directory.read_index()
    points = [(config, ["fingerprint"]) for config in grid.build_configs()]
    trials = directory.assign_trials(index, grid, points)
    assert [trial.name.removeprefix("init.snapshot=") for trial in trials] == [
        "run,align.options.k=..",
        "run,align.options.k=..-2",
        "RUN,align.options.k=..-3",
        "x_y,align.options.k=..",
    ]
    directory.write_index(index)
    assert directory.assign_trials(directory.read_index(), grid, points[::-1]) == trials[::-1]


def test_changed_weights_file_is_rejected_also_for_a_new_grid_point(tmp_path):
    directory = SweepDirectory(tmp_path)
    index = directory.read_index()

    def assign_trial(weights_name, seed, weights_hash):
        grid = parse_grid(f"snapshot.weights=[{weights_name}]", f"seed=[{seed}]")
        directory.assign_trials(index, grid, [(*grid.build_configs(), ["cohort", weights_hash])])

    assign_trial("a.pth", 0, "first")
    assign_trial("b.pth", 0, "second")
    assign_trial("a.pth", 1, "first")
    for seed in (0, 2):
        with pytest.raises(TrajdistError, match="a file of initial weights, changed"):
            assign_trial("a.pth", seed, "second")


def rank_trials(metrics_by_point):
    trials = [
        Trial(f"{lr}-{fold}", {"train.lr": lr, "data.fold": fold}, None)
        for lr, fold in metrics_by_point
    ]
    outcomes = [
        TrialOutcome(status="finished" if metrics else "diverged", metrics=metrics)
        for metrics in metrics_by_point.values()
    ]
    return compute_sweep_results(trials, outcomes)


def test_folds_are_averaged_and_a_diverged_fold_excludes_its_settings(tmp_path):
    aurocs = {1: [0.9, 0.5, None], 2: [0.75, 0.75, None], 3: [1.0, 1.0, None]}
    metrics_by_point = {
        (lr, fold): {"auroc": auroc, "log_loss": 0.5}
        for lr in aurocs
        for fold, auroc in enumerate(aurocs[lr])
    }
    results = rank_trials(metrics_by_point | {(3, 1): {}})
    assert [(entry["rank"], entry["values"]["train.lr"]) for entry in results["candidates"]] == [
        (1, 2),
        (2, 1),
        (None, 3),
    ]
    assert results["best"]["trials"] == ["2-0", "2-1", "2-2"]
    summary = "\n".join(format_summary(results, SweepDirectory(tmp_path)))
    assert "Best: train.lr=2, with mean validation auroc 0.750" in summary
    assert "No single seed or fold is best" in summary


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ({"mae": 2.0, "rmse": 2.0}, {"mae": 1.0, "rmse": 3.0}),
        ({"auroc": 1.0, "log_loss": 0.4}, {"auroc": 1.0, "log_loss": 0.3}),
        ({"auroc": None, "log_loss": 0.4}, {"auroc": None, "log_loss": 0.3}),
    ],
)
def test_ranking_minimizes_errors_and_breaks_ties_by_the_loss(worse, better):
    assert rank_trials({(1, 0): worse, (2, 0): better})["best"]["trials"] == ["2-0"]
