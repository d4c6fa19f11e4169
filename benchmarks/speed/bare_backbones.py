"""A baseline: timm's two backbones alone, on preallocated tensors, with their fastest settings.

Usage:
    python benchmarks/speed/bare_backbones.py "[[VIT_IMAGES, RESNET_IMAGES], ...]" LOG.jsonl bf16
"""

import json
import sys
import time
from pathlib import Path

import timm
import torch
from torch import nn

from trajdist.utils.allocator import configure_malloc_retention


def main(image_counts_by_step: list[list[int]], metrics_path: Path, use_bf16: bool) -> None:
    """Train one step per pair of ViT and ResNet image counts, and log the throughput."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    configure_malloc_retention()
    # Fused attention is faster, except in bf16 on a CPU.
    timm.layers.set_fused_attn(device == "cuda" or not use_bf16)
    backbones = nn.ModuleList(
        timm.create_model(name, num_classes=0) for name in ("vit_small_patch16_224", "resnet18")
    )
    for layer in backbones.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    backbones.to(device, memory_format=torch.channels_last)
    if device == "cuda":
        for backbone in backbones:
            backbone.compile()  # A second image count recompiles once, with dynamic shapes.
    optimizer = torch.optim.AdamW(backbones.parameters(), lr=3e-5, fused=True)
    images = torch.randn(max(map(max, image_counts_by_step)), 3, 224, 224, device=device)
    images = images.contiguous(memory_format=torch.channels_last)

    records = []
    start_time = time.perf_counter()
    unlogged_image_count = 0
    for step, image_counts in enumerate(image_counts_by_step, 1):
        with torch.autocast(device, torch.bfloat16, enabled=use_bf16):
            outputs = [
                backbone(images[:count])
                for backbone, count in zip(backbones, image_counts, strict=True)
                if count
            ]
        loss = torch.stack([output.float().square().mean() for output in outputs]).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        unlogged_image_count += image_counts[0]
        # `loss.item()` synchronizes with a GPU, so log only every tenth step there.
        if device == "cpu" or step % 10 == 0 or step == len(image_counts_by_step):
            record = {"step": step, "loss": loss.item(), "n_snapshots": image_counts[0]}
            record["images_per_s"] = unlogged_image_count / (time.perf_counter() - start_time)
            records.append(record)
            start_time = time.perf_counter()
            unlogged_image_count = 0
    metrics_path.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "bf16")
