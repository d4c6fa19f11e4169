import pytest
import torch

from tests.support import build_train_module_and_batch
from trajdist.training import memory_estimator


@pytest.fixture
def build_with_memory(edge_case_cohort, monkeypatch):
    def build_train_module(megabytes, settings=None):
        monkeypatch.setattr(
            memory_estimator, "get_device_memory_bytes", lambda _: megabytes * 10**6
        )
        return build_train_module_and_batch(edge_case_cohort, settings or {})

    return build_train_module


def test_a_step_is_split_to_fit_the_memory_and_keeps_its_loss(build_with_memory):
    (small_module, split_batch), (large_module, whole_batch) = (
        build_with_memory(14),
        build_with_memory(8000),
    )
    assert (
        1 < split_batch.micro_batch_size < len(split_batch.images)
        and whole_batch.micro_batch_count == 1
    )
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(
            small_module.step(split_batch)[name], large_module.step(whole_batch)[name]
        )


def test_the_micro_batch_size_falls_as_saved_activations_grow(build_with_memory):
    frozen = {"train.freeze": "[snapshot.backbone, temporal.backbone]"}
    deep = {"snapshot.options": "{embed_dim: 48, depth: 12, num_heads: 2}"}
    sizes = [build_with_memory(1000, value)[1].micro_batch_size for value in (deep, {}, frozen)]
    assert sizes[0] < sizes[1] < sizes[2]


def test_memory_is_measured_with_the_kernels_that_training_uses(build_with_memory, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, options: function)  # compiling is slow
    wide = {"snapshot.options": "{embed_dim: 128, depth: 12, num_heads: 2}"}
    cpu_kernel_batch, compiled_batch = (
        build_with_memory(1000, wide | {"train.compile": value})[1] for value in (False, True)
    )
    assert compiled_batch.micro_batch_size < cpu_kernel_batch.micro_batch_size


def test_the_estimate_is_at_least_one_and_an_explicit_size_overrides_it(build_with_memory):
    assert build_with_memory(0)[1].micro_batch_size == 1
    assert build_with_memory(0, {"train.micro_batch": 5})[1].micro_batch_size == 5
