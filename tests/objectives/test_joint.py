"""The training step's loss and gradient against a reference that loops over patients."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support import build_smoke_config, build_train_module_and_batch, pack_rows
from trajdist.data.batch import MicroBatch
from trajdist.errors import TrajdistError
from trajdist.objectives.joint import JointObjective
from trajdist.tasks.class_weights import compute_class_weights
from trajdist.training.setup import resolve_training_data

CLASS_WEIGHTS = [1.0, 3.0, 0.5]
ALIGN_WEIGHT = 0.7
OVERRIDES = {
    "data.image_size": 32,
    "train.batch_size": 9,
    "train.clip": 0,
    "train.class_weights": CLASS_WEIGHTS,
    "align.weight": ALIGN_WEIGHT,
}


def build_first_step(cohort, overrides=None):
    return build_train_module_and_batch(cohort, OVERRIDES | (overrides or {}))


def compute_cohort_class_weights(cohort, overrides):
    config = build_smoke_config(cohort, overrides=overrides)
    return compute_class_weights(resolve_training_data(config, [cohort]).sources, config.train)


def run_step_and_capture_gradient(train_module, batch):
    """Return the step's loss terms, and the flattened gradient that the optimizer received."""
    gradient = []
    parameters = list(train_module.objective.model.parameters())
    train_module.strategy.optimizer.register_step_pre_hook(
        lambda *_: gradient.extend(parameter.grad.flatten().clone() for parameter in parameters)
    )
    return train_module.step(batch), torch.cat(gradient)


def compute_weighted_cross_entropy(examples):
    """Average over (logits, label, sample_weight) triples."""
    weights = [sample_weight * CLASS_WEIGHTS[label] for _, label, sample_weight in examples]
    losses = [-logits.log_softmax(dim=0)[label] for logits, label, _ in examples]
    return sum(weight * loss for weight, loss in zip(weights, losses, strict=True)) / sum(weights)


def compute_reference_terms(model, cohort, image_by_row, weight_by):
    patients = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in sorted(image_by_row):
        series = patients[cohort.patient_indices[row]][cohort.series_indices[row]]
        series[cohort.visit_indices[row]].append(row)
    label_by_row = {
        row: int(cohort.labels[row, 0]) for row in image_by_row if not np.isnan(cohort.labels[row])
    }
    snapshot, temporal = model.snapshot, model.temporal

    xs, ys, x_examples, y_examples = [], [], [], []
    for all_series in patients.values():
        rows = [row for series in all_series.values() for visit in series.values() for row in visit]
        labelled_rows = [row for row in rows if row in label_by_row]
        for row in rows:
            x = snapshot.projection(snapshot.backbone(image_by_row[row][None]))[0]
            xs.append(x / x.norm())
            if row in labelled_rows:
                sample_weight = 1 / len(labelled_rows) if weight_by == "patient" else 1
                x_examples.append((snapshot.head(xs[-1]), label_by_row[row], sample_weight))
        for series in all_series.values():
            visits = list(series.values())
            if len(visits) < 2:
                continue
            labelled_visits = [
                index for index, visit in enumerate(visits) if visit[0] in label_by_row
            ]
            visits = visits[: labelled_visits[-1] + 1] if labelled_visits else visits
            visit_images = [torch.stack([image_by_row[row] for row in visit]) for visit in visits]
            features = torch.stack([temporal.backbone(images).mean(0) for images in visit_images])
            features = temporal.norm(temporal.projection(features))
            visit_mask = torch.ones(1, len(visits), dtype=torch.bool)
            y = temporal.tcn(features[None], visit_mask, times=None)[0][0]
            ys.append(y / y.norm())
            if labelled_visits:
                y_examples.append((temporal.head(ys[-1]), label_by_row[visits[-1][0]], 1))

    mmd = ((sum(xs) / len(xs) - sum(ys) / len(ys)) ** 2).sum()
    loss = (
        compute_weighted_cross_entropy(x_examples)
        + compute_weighted_cross_entropy(y_examples)
        + ALIGN_WEIGHT * mmd
    )
    return {"loss": loss, "mmd": mmd, "n_snapshots": len(xs), "m_trajectories": len(ys)}


@pytest.mark.parametrize(("weight_by", "micro_batch"), [("patient", "null"), ("image", 4)])
def test_loss_and_gradient_match_the_reference(edge_case_cohort, weight_by, micro_batch):
    overrides = {"train.weight_by": weight_by, "train.micro_batch": micro_batch}
    train_module, batch = build_first_step(edge_case_cohort, overrides)
    model = train_module.objective.model
    images = train_module.objective.preprocess_images(
        MicroBatch(batch.images, batch.random_values, 0)
    )
    image_by_row = dict(zip(batch.rows.tolist(), images, strict=True))
    expected = compute_reference_terms(model, edge_case_cohort, image_by_row, weight_by)
    expected_gradients = torch.autograd.grad(expected["loss"], model.parameters())
    expected_gradient = torch.cat([gradient.flatten() for gradient in expected_gradients])

    terms, gradient = run_step_and_capture_gradient(train_module, batch)

    assert (expected["n_snapshots"], expected["m_trajectories"]) == (25, 5)
    for name, value in expected.items():
        assert terms[name].item() == pytest.approx(torch.as_tensor(value).item(), rel=1e-5)
    assert (gradient - expected_gradient).norm() < 1e-5 * expected_gradient.norm()
    assert terms["grad_norm"] == pytest.approx(expected_gradient.double().norm().item(), rel=1e-4)


def test_a_subclass_adds_a_loss_term_through_sums_and_totals(edge_case_cohort):
    class LogitPenaltyObjective(JointObjective):
        def compute_local_sums(self, outputs, batch):
            penalties = outputs.snapshot_logits.square().sum(dim=1) * batch.snapshot_mask
            return super().compute_local_sums(outputs, batch) | {"penalty": penalties.sum()}

        def compute_loss_terms(self, totals, progress):
            terms = super().compute_loss_terms(totals, progress)
            penalty = totals["penalty"] / totals["n"].clamp(min=1)
            return terms | {"loss": terms["loss"] + 0.1 * penalty, "penalty": penalty}

    train_module, batch = build_first_step(edge_case_cohort)
    base = train_module.objective
    extended = LogitPenaltyObjective(base.model, base.task, base.config, base.use_bf16)
    features = extended.forward_encoders(batch.split_micro_batches()[0])
    outputs = extended.forward_heads(features, batch.trajectories)
    progress = torch.tensor(1.0)

    actual = extended.compute_losses(outputs, batch, progress)["loss"]

    penalty = outputs.snapshot_logits.square().sum(dim=1).mean()
    expected = base.compute_losses(outputs, batch, progress)["loss"] + 0.1 * penalty
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, outputs.snapshot_logits),
        torch.autograd.grad(expected, outputs.snapshot_logits),
    )


@pytest.mark.parametrize(("micro_batch", "expected_sizes"), [(25, [25]), (10, [10, 5, 10, 10, 5])])
def test_only_micro_batches_after_the_first_are_encoded_twice(
    edge_case_cohort, micro_batch, expected_sizes
):
    train_module, batch = build_first_step(edge_case_cohort, {"train.micro_batch": micro_batch})
    batch_sizes = []
    vit = train_module.objective.model.snapshot.backbone.net
    vit.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    train_module.step(batch)
    assert batch_sizes == expected_sizes


def test_trajectory_encoder_receives_no_padding(edge_case_cohort):
    train_module, batch = build_first_step(edge_case_cohort)
    batch_sizes = []
    resnet = train_module.objective.model.temporal.backbone.net
    resnet.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    train_module.step(batch)
    assert batch_sizes == [9 + 4 + 4 + 3]


def test_a_replayed_micro_batch_has_the_same_dropout_masks(edge_case_cohort):
    train_module, batch = build_first_step(
        edge_case_cohort, {"snapshot.drop_path": 0.5, "train.micro_batch": 15}
    )
    features = []
    backbone = train_module.objective.model.snapshot.backbone
    backbone.register_forward_hook(lambda _, inputs, output: features.append((*inputs, output)))

    def encode_first_images(*_):
        backbone(features[0][0])

    train_module.strategy.optimizer.register_step_pre_hook(encode_first_images)
    train_module.step(batch)
    (_, cached), _, (_, replayed), (_, with_other_masks) = features
    torch.testing.assert_close(replayed, cached)
    assert not torch.allclose(with_other_masks, cached, atol=1e-3)


def test_loss_is_zero_without_trajectories_or_labels(tmp_path):
    cohort = pack_rows(tmp_path, [("a", 0, ""), ("b", 0, "")])
    terms, gradient = run_step_and_capture_gradient(
        *build_first_step(cohort, {"train.class_weights": "null"})
    )
    assert (terms["loss"], terms["mmd"], terms["m_trajectories"]) == (0, 0, 0)
    assert not gradient.any()


def test_bf16_applies_only_to_the_backbones(edge_case_cohort):
    train_module, batch = build_first_step(edge_case_cohort, {"train.precision": "bf16"})
    dtypes = {}
    for name, layer in train_module.objective.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(
                lambda _, __, output, name=name: dtypes.update({name: output.dtype})
            )
    train_module.step(batch)
    assert {(".backbone." in name, dtype) for name, dtype in dtypes.items()} == {
        (True, torch.bfloat16),
        (False, torch.float32),
    }


@pytest.mark.parametrize(("weight_by", "ratio"), [("patient", 2), ("image", 2 / 3)])
def test_balanced_class_weights(tmp_path, weight_by, ratio):
    cohort = pack_rows(tmp_path, [("a", 0, 0), ("b", 0, 0), *[("c", day, 1) for day in range(3)]])
    overrides = {"train.class_weights": "balanced", "train.weight_by": weight_by}
    negative, positive = compute_cohort_class_weights(cohort, overrides)
    assert positive / negative == pytest.approx(ratio)
    with pytest.raises(TrajdistError, match="one weight for each"):
        compute_cohort_class_weights(cohort, OVERRIDES)


def test_multilabel_loss_weights_findings_and_ignores_missing_labels(tmp_path):
    rows = [("p", 0, 1, 0), ("q", 0, 0, ""), ("r", 0, 0, 1), ("s", 0, "", "")]
    cohort = pack_rows(tmp_path, rows, ("patient", "time", "a", "b"), label=["a", "b"])
    train_module, batch = build_first_step(cohort, {"train.class_weights": "balanced"})
    snapshot = train_module.objective.model.snapshot
    images = train_module.objective.preprocess_images(batch.split_micro_batches()[0])
    logits = snapshot(snapshot.backbone(images)).logits
    patient_names = cohort.read_row_metadata(batch.rows.numpy())["patient"]
    probabilities = dict(zip(patient_names, logits.sigmoid(), strict=True))
    # Finding a is absent twice as often as it is present, so its positive label has weight 2.
    likelihoods = [
        probabilities["p"][0] ** 2,
        1 - probabilities["p"][1],
        1 - probabilities["q"][0],
        1 - probabilities["r"][0],
        probabilities["r"][1],
    ]
    expected = -torch.stack(likelihoods).log().sum() / 6
    assert train_module.step(batch)["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
