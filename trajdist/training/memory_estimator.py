"""Estimation of the micro-batch size, for a run that leaves `train.micro_batch` unset."""

import os

import torch
from torch import Tensor

from trajdist.data.batch import MicroBatch
from trajdist.data.transforms import AUGMENTATION_RANDOM_VALUE_COUNT
from trajdist.distributed import collectives
from trajdist.distributed.runtime import Runtime
from trajdist.models.encoders.backbone import Backbone
from trajdist.objectives.base import AnyObjective

WEIGHT_COPY_COUNT = 5  # the weights, two copies of their gradient, and Adam's two moments
WORKING_BYTES_PER_PIXEL = 200  # for temporary tensors that autograd does not save
ACTIVATION_MEMORY_FRACTION = 0.5  # the rest is for the TCN, batches, libraries and fragmentation
MAX_CPU_ACTIVATION_BYTES = 3e9  # a job or a container is often limited to less than the total


def estimate_micro_batch_size(objective: AnyObjective, runtime: Runtime) -> int | None:
    """Estimate the number of images that fit in one forward and backward pass.

    It uses the total memory and not the free memory, so that a resumed run gets the same size. All
    ranks must call it.

    Returns:
        The smallest estimate of any rank, and at least 1. None if the model has no backbone.
    """
    model, device = objective.model, runtime.device
    if not any(isinstance(module, Backbone) for module in model.modules()):
        return None
    activation_bytes = _measure_activation_bytes(objective, 2, device)
    activation_bytes -= _measure_activation_bytes(objective, 1, device)
    bytes_per_image = activation_bytes + WORKING_BYTES_PER_PIXEL * model.spec.image_size**2
    sharded_count = runtime.sharding.sharded_copy_count
    copy_count = WEIGHT_COPY_COUNT - sharded_count + sharded_count / collectives.get_world_size()
    state_bytes = copy_count * sum(parameter.nbytes for parameter in model.parameters())
    state_bytes += sum(buffer.nbytes for buffer in model.buffers())
    budget_bytes = ACTIVATION_MEMORY_FRACTION * (get_device_memory_bytes(device) - state_bytes)
    if device.type != "cuda":
        budget_bytes = min(budget_bytes, MAX_CPU_ACTIVATION_BYTES)
    return max(min(collectives.all_gather_objects(int(budget_bytes / bytes_per_image))), 1)


def get_device_memory_bytes(device: torch.device) -> int:
    """Return a GPU's total memory, or this rank's equal part of the node's physical memory."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    node_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return node_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def create_blank_micro_batch(
    objective: AnyObjective, image_count: int, device: torch.device
) -> MicroBatch:
    """Return black images that are both snapshots and parts of trajectories."""
    size = objective.model.spec.stored_size
    images = torch.zeros(image_count, 3, size, size, dtype=torch.uint8, device=device)
    random_values = torch.zeros(
        image_count,
        AUGMENTATION_RANDOM_VALUE_COUNT + objective.extra_random_value_count,
        device=device,
    )
    return MicroBatch(images, random_values, image_count)


def _measure_activation_bytes(
    objective: AnyObjective, image_count: int, device: torch.device
) -> int:
    """Return the bytes that `forward_encoders` saves for backward on `image_count` images."""
    saved_storages = {}

    def record_storage(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        saved_storages[storage.data_ptr()] = storage  # the reference keeps its address unique

    with torch.autograd.graph.saved_tensors_hooks(record_storage, torch.as_tensor):
        objective.forward_encoders(create_blank_micro_batch(objective, image_count, device))
    return sum(storage.nbytes() for storage in saved_storages.values())
