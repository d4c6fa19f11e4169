import json

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import (
    SMOKE_CONFIG_PATH,
    build_smoke_config,
    invoke_cli,
    load_example_config,
    load_tensorboard_events,
    pack_rows,
    to_override_arguments,
    train_in_process,
)
from trajdist.data.batch import collate_batch
from trajdist.data.planner import BatchPlanner
from trajdist.errors import TrajdistError
from trajdist.objectives.contrastive import compute_contrastive_losses
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import open_training_data, resolve_training_data

PATIENTS = torch.tensor([4, 4, 4, 7, 9, 9])
PRETRAINING_OVERRIDES = {"objective": "pretraining", "data.image_size": 32}


def sample_views():
    views = torch.randn(len(PATIENTS), 2, 5, generator=torch.Generator().manual_seed(0))
    return functional.normalize(views.double(), dim=-1).requires_grad_()


def compute_losses(views):
    return compute_contrastive_losses(views, PATIENTS, torch.arange(len(views)), len(views), 0.3)


def build_pretraining_model(cohort, overrides):
    config = build_smoke_config(cohort, overrides=PRETRAINING_OVERRIDES | overrides)
    return build_initial_model(config, resolve_training_data(config, [cohort]))


def test_contrastive_loss_and_gradient_match_the_reference():
    views = sample_views()
    expected = []
    for image, patient in enumerate(PATIENTS):
        negatives = views[patient != PATIENTS].flatten(0, 1)
        for anchor, positive in (views[image], views[image].flip(0)):
            logits = torch.cat([positive[None], negatives]) @ anchor / 0.3
            expected.append(-logits.log_softmax(0)[0])

    actual = compute_losses(views)

    torch.testing.assert_close(actual, torch.stack(expected))
    gradients = [torch.autograd.grad(total, views)[0] for total in (actual.sum(), sum(expected))]
    torch.testing.assert_close(*gradients)


def test_a_patients_images_are_never_negatives_of_each_other():
    views = sample_views().detach()
    before = compute_losses(views).view(-1, 2)
    views[1] = views[0]
    after = compute_losses(views).view(-1, 2)
    assert (before == after).all(dim=1).tolist() == [True, False, True, False, False, False]


def test_a_patient_sampled_twice_in_a_step_has_one_id(cohort, mixture_overrides):
    config = build_smoke_config(
        cohort, overrides=mixture_overrides | PRETRAINING_OVERRIDES | {"train.batch_size": 32}
    )
    plan = next(BatchPlanner(open_training_data(config), config, 0, 1).plan_training_steps([0]))
    pixels = [np.zeros((1, 32, 32), np.uint8)] * int(plan.rank_row_counts.sum())
    patients = {
        (cohort_slice.source_index, patient)
        for cohort_slice in plan.cohort_slices
        for patient in cohort_slice.cohort.patient_indices[cohort_slice.selection.rows]
    }
    augmentation_keys = {cohort_slice.augmentation_key for cohort_slice in plan.cohort_slices}
    source_indices = {cohort_slice.source_index for cohort_slice in plan.cohort_slices}
    assert len(augmentation_keys) > len(source_indices)  # the step spans two epochs
    assert len(collate_batch(plan, pixels).patients.unique()) == len(patients)


def test_masked_patches_affect_neither_the_vit_nor_the_decoder(cohort):
    model = build_pretraining_model(cohort, {})
    images = torch.rand(1, 1, 32, 32, requires_grad=True)
    class_token, predicted_patches = model(images, torch.tensor([[2, 1, 0, 3]]), visible_count=2)
    (class_token.square().sum() + predicted_patches.sum()).backward()
    assert (model.to_patches(images.grad) != 0).any(dim=2).tolist() == [[False, True, True, False]]
    torch.testing.assert_close(model.to_images(model.to_patches(images))[:, :1], images)


@pytest.mark.slow
def test_example_config_reduces_the_loss_and_logs_reconstructions(cohort, tmp_path):
    short_run = {"data.image_size": 32, "train.epochs": 40, "train.lr": 3e-3, "out": tmp_path}
    overrides = load_example_config("pretraining") | short_run | {"data.path": cohort.location}
    invoke_cli("pretrain", SMOKE_CONFIG_PATH, *to_override_arguments(overrides))
    events = load_tensorboard_events(tmp_path)
    errors = [point.value for point in events.Scalars("train/reconstruction_loss")]
    assert errors[-1] < errors[0] / 2
    assert [point.step for point in events.Scalars("val_probe_all/auroc")] == [0, 40]
    assert events.Images("reconstructions")[-1].height > 3 * 32
    assert not (tmp_path / "best.safetensors").exists()
    assert "a linear probe" in invoke_cli("evaluate", tmp_path)
    with pytest.raises(TrajdistError, match=r"init\.snapshot"):
        invoke_cli("predict", tmp_path, tmp_path)


def test_pretraining_needs_no_labels(tmp_path):
    rows = [(patient, 0, "") for patient in range(6)]
    cohort = pack_rows(tmp_path, rows, val=0.3)
    run = train_in_process(
        build_smoke_config(cohort, tmp_path / "run", PRETRAINING_OVERRIDES | {"train.steps": 2})
    )
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert [line["n_snapshots"] for line in lines] == [4, 4]


def test_a_backbone_without_patches_is_rejected(cohort):
    overrides = {"snapshot.backbone": "test_resnet", "snapshot.options": "{}"}
    with pytest.raises(TrajdistError, match="needs a plain ViT"):
        build_pretraining_model(cohort, overrides)
