"""A baseline: timm's two backbones on preallocated tensors, fully compiled, in one CUDA graph.

    python benchmarks/speed/captured_backbones.py VIT_IMAGES RESNET_IMAGES

The script prints "ready" after compiling, waits for a line on stdin, then prints its images/s.
"""

import sys
import time

import timm
import torch
from torch import nn

WARM_UP_STEPS = 3
TIMED_SECONDS = 2


def main(image_counts: list[int]) -> None:
    """Capture and time a training step. `image_counts` is [ViT images, ResNet images]."""
    backbones = nn.ModuleList(
        timm.create_model(name, num_classes=0) for name in ("vit_small_patch16_224", "resnet18")
    )
    for layer in backbones.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    backbones.to("cuda", memory_format=torch.channels_last)
    for backbone in backbones:
        backbone.compile(dynamic=False)
    optimizer = torch.optim.AdamW(backbones.parameters(), lr=3e-5, fused=True, capturable=True)
    images = torch.randn(max(image_counts), 3, 224, 224, device="cuda")
    images = images.contiguous(memory_format=torch.channels_last)

    def run_training_step() -> None:
        """Run the forward pass, the backward pass and the optimizer update."""
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            outputs = [
                backbone(images[:count])
                for backbone, count in zip(backbones, image_counts, strict=True)
            ]
        torch.stack([output.float().square().mean() for output in outputs]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            run_training_step()
    with torch.cuda.graph(graph, stream=stream):
        run_training_step()
    graph.replay()
    torch.cuda.synchronize()
    print("ready", flush=True)
    sys.stdin.readline()

    start_time = time.perf_counter()
    step_count = 0
    while time.perf_counter() - start_time < TIMED_SECONDS:
        for _ in range(20):
            graph.replay()
        torch.cuda.synchronize()
        step_count += 20
    print(step_count * image_counts[0] / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
