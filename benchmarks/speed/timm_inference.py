"""A baseline: a plain fp32 inference loop over image files with PIL, following timm's guide.

Usage:
    python benchmarks/speed/timm_inference.py MANIFEST.csv OUTPUT.csv [--histories]
"""

import csv
import sys
from collections import Counter
from pathlib import Path

import timm
import torch
from PIL import Image

BATCH_SIZE = 32


@torch.inference_mode()
def main(manifest_path: Path, output_path: Path, should_encode_histories: bool) -> None:
    """Write the ViT's probability for each image of a manifest.

    Args:
        manifest_path: A CSV file with the columns `patient` and `image`.
        output_path: The CSV file to write.
        should_encode_histories: Whether to also run the ResNet on the images of patients with
            several visits, as `evaluate` does.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vit = timm.create_model("vit_small_patch16_224", num_classes=2).to(device).eval()
    resnet = None
    if should_encode_histories:
        resnet = timm.create_model("resnet18", num_classes=0).to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(vit))
    rows = list(csv.DictReader(manifest_path.read_text().splitlines()))
    visit_counts = Counter(row["patient"] for row in rows)
    with output_path.open("w", newline="") as file:
        for start in range(0, len(rows), BATCH_SIZE):
            batch_rows = rows[start : start + BATCH_SIZE]
            names = [row["image"] for row in batch_rows]
            pil_images = [Image.open(manifest_path.parent / name).convert("RGB") for name in names]
            images = torch.stack([transform(image) for image in pil_images]).to(device)
            probabilities = vit(images).softmax(dim=1)[:, 1].tolist()
            history_indices = [
                index for index, row in enumerate(batch_rows) if visit_counts[row["patient"]] > 1
            ]
            if resnet and history_indices:
                resnet(images[history_indices]).cpu()
            csv.writer(file).writerows(zip(names, probabilities, strict=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), "--histories" in sys.argv)
