"""What `log.trackers` sends to Accelerate's trackers."""

import json

import pytest
from accelerate import tracking
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import build_smoke_config, read_training_metrics, train_in_process
from trajdist.errors import TrajdistError


def test_a_tracker_receives_only_the_logged_scalars(cohort, tmp_path):
    settings = {"data.image_size": 32, "train.steps": 2, "log.trackers": "[tensorboard]"}
    run = train_in_process(build_smoke_config(cohort, tmp_path, settings))
    (event_path,) = (run / "tracker").iterdir()
    events = EventAccumulator(str(event_path)).Reload()

    assert {kind for kind, tags in events.Tags().items() if tags} == {"scalars"}
    assert str(tmp_path.parent).encode() not in event_path.read_bytes()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == [
        (record["step"], pytest.approx(record["loss"])) for record in read_training_metrics(run)
    ]
    validation = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["validation"]
    (event,) = events.Scalars("val_all/log_loss")
    assert (event.step, event.value) == (2, pytest.approx(validation["all"]["log_loss"]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wand", "unsupported tracker 'wand'. Choose from mlflow"),
        ("all", "unsupported tracker 'all'"),
        ("clearml", "unsupported tracker 'clearml'"),
        ("wandb", "'wandb', which is not installed"),
    ],
)
def test_an_unavailable_tracker_is_rejected_before_training(
    cohort, tmp_path, monkeypatch, name, message
):
    monkeypatch.setattr(tracking, "get_available_trackers", list)
    with pytest.raises(TrajdistError, match=message):
        train_in_process(build_smoke_config(cohort, tmp_path / "run", {"log.trackers": name}))
    assert not (tmp_path / "run").exists()
