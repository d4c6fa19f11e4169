"""The baseline: the same model and loss, trained as the libraries' tutorials suggest.

It reads WebDataset shards of 256 px PNGs, and applies PIL and torchvision transforms in a worker.
Trajectories are padded to the batch's maximum length before the ResNet. Training uses eager mode
and the default AdamW. The TCN is imported from trajdist.

    python benchmarks/speed/stock_recipe.py SHARDS METRICS.jsonl --precision fp32
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path
from typing import Any

import timm
import torch
import webdataset as wds
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms import v2

from trajdist.config.schema import TemporalConfig
from trajdist.models.tcn import AttentionTCN

PATIENTS_PER_STEP = 16
EMBEDDING_DIM = 512

TRANSFORM = v2.Compose(
    [
        v2.RandomResizedCrop(224, scale=(0.75, 1.0)),
        v2.RandomRotation(10),
        v2.ColorJitter(brightness=0.1, contrast=0.2),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


def transform_sample(sample: dict[str, Any]) -> tuple[Tensor, int]:
    """Return a patient's augmented images [visits, 3, 224, 224] and label."""
    images = [TRANSFORM(sample[key]) for key in sorted(sample) if key.endswith(".png")]
    return torch.stack(images), sample["cls"]


def collate_patients(patients: list[tuple[Tensor, int]]) -> dict[str, Tensor]:
    """Batch all images as snapshots, and histories of several visits as padded trajectories."""
    lengths = torch.tensor([len(history) for history, _ in patients])
    labels = torch.tensor([label for _, label in patients])
    trajectories = [history for history, _ in patients if len(history) > 1]
    return {
        "snapshots": torch.cat([history for history, _ in patients]),
        "snapshot_labels": labels.repeat_interleave(lengths),
        "padded_trajectories": pad_sequence(trajectories, batch_first=True)
        if trajectories
        else torch.zeros(0),
        "lengths": lengths[lengths > 1],
        "trajectory_labels": labels[lengths > 1],
    }


class StockModel(nn.Module):
    """ViT-S/16 for snapshots, ResNet-18 and a TCN for trajectories, and a head for each."""

    def __init__(self) -> None:
        super().__init__()
        self.vit = timm.create_model("vit_small_patch16_224", num_classes=EMBEDDING_DIM)
        self.resnet = timm.create_model("resnet18", num_classes=0)
        for layer in self.resnet.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval().requires_grad_(False)  # frozen, as in trajdist
        self.tcn = AttentionTCN(EMBEDDING_DIM, TemporalConfig())
        self.snapshot_head = nn.Linear(EMBEDDING_DIM, 2)
        self.trajectory_head = nn.Linear(EMBEDDING_DIM, 2)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Return the sum of both branches' cross-entropy and their linear MMD."""
        snapshot_embeddings = functional.normalize(self.vit(batch["snapshots"]).float())
        snapshot_logits = self.snapshot_head(snapshot_embeddings)
        loss = functional.cross_entropy(snapshot_logits, batch["snapshot_labels"])
        trajectories = batch["padded_trajectories"]
        if len(trajectories) == 0:
            return loss
        visits = self.resnet(trajectories.flatten(0, 1)).unflatten(0, trajectories.shape[:2])
        device = snapshot_embeddings.device
        with torch.autocast(device.type, enabled=False):
            visit_indices = torch.arange(trajectories.shape[1], device=device)
            visit_mask = visit_indices < batch["lengths"][:, None]
            visits = functional.layer_norm(visits.float(), [EMBEDDING_DIM])
            pooled_features, _ = self.tcn(visits, visit_mask, times=None)
            trajectory_embeddings = functional.normalize(pooled_features)
            trajectory_logits = self.trajectory_head(trajectory_embeddings)
            loss += functional.cross_entropy(trajectory_logits, batch["trajectory_labels"])
            mean_difference = snapshot_embeddings.mean(dim=0) - trajectory_embeddings.mean(dim=0)
            return loss + mean_difference.square().sum()


def main() -> None:
    """Train for one pass over the shards, and log each step's loss and throughput."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard_pattern", help="brace pattern of the WebDataset shards")
    parser.add_argument("metrics_path", type=Path, help="JSON Lines file to write")
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--workers", type=int, default=1, help="loader workers")
    parser.add_argument(
        "--batch-size", type=int, default=PATIENTS_PER_STEP, help="patients per step"
    )
    arguments = parser.parse_args()

    multiprocessing.set_start_method("fork")  # trajdist's loader workers also use fork.
    accelerator = Accelerator(mixed_precision="bf16" if arguments.precision == "bf16" else "no")
    dataset = (
        wds.WebDataset(arguments.shard_pattern, shardshuffle=False)  # already shuffled on disk
        .decode("pil")
        .map(transform_sample)
        .batched(arguments.batch_size, collation_fn=collate_patients)
    )
    is_on_gpu = accelerator.device.type == "cuda"
    loader = wds.WebLoader(
        dataset, batch_size=None, num_workers=arguments.workers, pin_memory=is_on_gpu
    )
    model = StockModel()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-5))

    with arguments.metrics_path.open("w") as metrics_file:
        start_time = time.perf_counter()
        for step, batch in enumerate(loader, 1):
            batch = {
                name: tensor.to(accelerator.device, non_blocking=True)
                for name, tensor in batch.items()
            }
            loss = model(batch)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            record = {"step": step, "loss": loss.item(), "n_snapshots": len(batch["snapshots"])}
            record["images_per_s"] = record["n_snapshots"] / (time.perf_counter() - start_time)
            start_time = time.perf_counter()
            print(json.dumps(record), file=metrics_file)


if __name__ == "__main__":
    main()
