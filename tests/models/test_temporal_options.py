import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

from tests.support import build_smoke_config, pack_rows
from trajdist.config.schema import TemporalConfig
from trajdist.distributed.runtime import open_runtime
from trajdist.models.pooling import compute_received_attention, pool_images
from trajdist.models.tcn import AttentionTCN, SelfAttention
from trajdist.training.setup import open_training_data
from trajdist.training.train_module import TrainModule

DIM = 16
LENGTHS = [9, 2, 5, 1]
VISIT_MASK = torch.arange(9) < torch.tensor(LENGTHS)[:, None]
TIMES = torch.tensor([0, 1, 3, 4, 9, 10, 12, 20, 21.0]) * VISIT_MASK
TIME_OPTIONS = {"time_encoding": True, "time_decay": True}


@pytest.fixture
def visits():
    torch.manual_seed(0)
    return torch.randn(4, 9, DIM)


def build_tcn(**options):
    return AttentionTCN(DIM, TemporalConfig(heads=2, **options))


@pytest.mark.parametrize("causal", [True, False])
def test_later_visits_affect_earlier_ones_only_without_causal_attention(visits, causal):
    model = build_tcn(causal=causal, **TIME_OPTIONS)
    is_later = torch.arange(9) > 3
    perturbed_visits = torch.where(is_later[:, None], torch.randn_like(visits), visits)
    results = []
    for inputs, times in [(visits, TIMES), (perturbed_visits, TIMES + 5 * is_later)]:
        inputs = inputs.clone().requires_grad_()
        early_features = model.encode_visits(inputs, VISIT_MASK, times)[0][:, :4]
        gradients = torch.autograd.grad(
            early_features.square().sum(), [inputs, *model.parameters()]
        )
        results.append([early_features, *gradients])
    assert all(map(torch.equal, *results)) == causal
    assert results[0][1][:, is_later].any() != causal


def test_causal_received_attention_is_divided_by_the_query_count():
    attention = torch.tensor([[[1, 0, 0], [0.4, 0.6, 0], [0.5, 0.5, 0]]])
    received = compute_received_attention(
        attention, torch.tensor([[True, True, False]]), is_causal=True
    )
    assert received[0, :2].tolist() == pytest.approx([0.7, 0.6])


def test_scaled_causal_attention_matches_pytorch(visits):
    layer = SelfAttention(DIM, TemporalConfig(heads=2, scaled=True, causal=True))
    queries, keys, values = (
        projection(visits[0]).view(9, 2, -1).transpose(0, 1)
        for projection in (layer.queries, layer.keys, layer.values)
    )
    attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    output, _ = layer(visits, VISIT_MASK, TIMES)
    torch.testing.assert_close(output[0], visits[0] + attended.transpose(0, 1).flatten(1))


def test_attention_decays_with_distance_in_time():
    layer = SelfAttention(DIM, TemporalConfig(heads=2, time_decay=True))
    _, attention = layer(torch.ones(4, 9, DIM), VISIT_MASK, TIMES)
    nearest_first = (TIMES[0] - TIMES[0, 4]).abs().argsort()
    assert (attention[0, 4, nearest_first].diff() < 0).all()


@pytest.mark.parametrize(
    "options",
    [TIME_OPTIONS, {"causal": True}, {"pooling": "gated"}, {"pooling": "monotonic"}],
    ids=str,
)
def test_output_is_independent_of_padding_and_other_trajectories(visits, options):
    model = build_tcn(**options)
    batch_features, weights = model(visits, VISIT_MASK, TIMES)
    assert weights[0].max() > 1.05 * weights[0].min()
    for row, length in enumerate(LENGTHS):
        single_features, _ = model(
            *(tensor[row, None, :length] for tensor in (visits, VISIT_MASK, TIMES))
        )
        torch.testing.assert_close(batch_features[row], single_features[0])


def test_monotonic_weights_never_decrease(visits):
    model = build_tcn(pooling="monotonic")
    model.score.score.weight.data *= 100
    _, weights = model(visits, VISIT_MASK, TIMES)
    assert (weights.diff()[VISIT_MASK[:, 1:]] >= 0).all()


def test_images_are_pooled_by_a_softmax_within_each_visit():
    features, scores = torch.randn(5, 3), torch.tensor([500, 499, 0, -500, -501.0])
    pooled = pool_images(features, scores, torch.tensor([0, 0, 1, 3, 3]), visit_count=4)
    weights = torch.tensor([1.0, 0]).softmax(dim=0)
    expected = [weights @ features[:2], features[2], torch.zeros(3), weights @ features[3:]]
    torch.testing.assert_close(pooled, torch.stack(expected))


def build_first_step(cohort, overrides):
    config = build_smoke_config(cohort, overrides={"data.image_size": 32} | overrides)
    with open_runtime(config.train) as runtime:
        train_module = TrainModule(config, open_training_data(config), runtime)
    return train_module, next(train_module.load_training_batches([0]))


@pytest.mark.parametrize("option", TIME_OPTIONS)
@pytest.mark.slow
def test_loss_depends_on_time_gaps_but_not_on_their_origin_or_unit(tmp_path, option):
    def compute_trajectory_loss(name, times):
        rows = [(patient, time, patient % 2) for patient in range(5) for time in times]
        train_module, batch = build_first_step(
            pack_rows(tmp_path / name, rows), {f"temporal.{option}": True}
        )
        return train_module.step(batch)["trajectory_loss"].item()

    days = np.array([0, 2, 7, 8])
    expected = compute_trajectory_loss("days", days)
    assert (
        compute_trajectory_loss("dates", pd.Timestamp("2021-02-27") + pd.to_timedelta(days, "D"))
        == expected
    )
    assert compute_trajectory_loss("seconds", 1_700_000_000 + 86400 * days) == pytest.approx(
        expected, abs=1e-6
    )
    assert compute_trajectory_loss("other gaps", [0, 5, 6, 8]) != pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_large_visit_is_encoded_in_micro_batches(tmp_path):
    cohort = pack_rows(tmp_path, [("slide", tile % 2, tile % 2) for tile in range(200)])
    gradients = []
    for micro_batch_size in (16, 200):
        train_module, batch = build_first_step(
            cohort, {"temporal.image_pooling": "gated", "train.micro_batch": micro_batch_size}
        )
        temporal = train_module.objective.model.temporal
        batch_sizes = []
        temporal.backbone.register_forward_pre_hook(
            lambda _, inputs, batch_sizes=batch_sizes: batch_sizes.append(len(inputs[0]))
        )
        temporal.image_score.score.weight.register_hook(
            lambda gradient: gradients.append(gradient) if gradient.any() else None
        )
        train_module.step(batch)
        assert max(batch_sizes) == micro_batch_size
    accumulated_gradient, single_pass_gradient = gradients
    assert (accumulated_gradient - single_pass_gradient).norm() < 1e-3 * single_pass_gradient.norm()
