import io

import numpy as np
import pytest
from PIL import Image

from trajdist.imaging import near_duplicates
from trajdist.imaging.images import to_pixels
from trajdist.imaging.near_duplicates import (
    MAX_HAMMING_DISTANCE,
    SIGNATURE_BYTES,
    compute_signature,
    find_near_duplicates,
)


def build_image(seed):
    """Build a bright ellipse that all seeds share, with faint texture that they do not."""
    rows, columns = np.mgrid[-1:1:256j, -1:1:256j]
    noise = np.random.default_rng(seed).normal(0, 8, (48, 48)).astype(np.float32)
    texture = np.asarray(Image.fromarray(noise).resize((256, 256), Image.Resampling.BICUBIC))
    values = 40 + 140 * (rows**2 + 1.5 * columns**2 < 0.7) + texture
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def encode_as_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def compute_signatures(images, image_size=128):
    return np.array([compute_signature(to_pixels(image, image_size)) for image in images])


def test_copies_match_their_originals_and_distinct_images_do_not():
    originals = [build_image(seed) for seed in range(6)]
    copies = [
        encode_as_jpeg(originals[0], 75),
        encode_as_jpeg(originals[1].resize((180, 180)), 90),
        Image.merge(
            "RGB", [originals[2], originals[2], originals[2].point(lambda value: value // 2)]
        ),
    ]
    queries = compute_signatures([*originals[4:], *copies], image_size=224)
    matches = find_near_duplicates(queries, compute_signatures(originals[:4]))
    assert matches.query_indices.tolist() == [2, 3, 4]
    assert matches.reference_indices.tolist() == [0, 1, 2]


def test_search_agrees_with_brute_force(monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_CANDIDATE_COUNT", 64)
    rng = np.random.default_rng(0)
    references = rng.integers(0, 256, (60, SIGNATURE_BYTES), np.uint8)
    references[50:] = references[:10]
    references[40:50] = references[10:20] ^ np.packbits(rng.random((10, 512)) < 0.02, axis=1)
    # Two flips in each successive key are the worst case for the index.
    bit_order = np.argsort(np.arange(512) % 16 // 2, kind="stable")
    flips = np.argsort(bit_order) < np.arange(60)[:, None]
    queries = np.concatenate([references ^ np.packbits(flips, axis=1), references[::-1]])
    distances = np.bitwise_count(queries[:, None] ^ references).sum(axis=2)
    expected = np.flatnonzero(distances.min(axis=1) <= MAX_HAMMING_DISTANCE)
    matches = find_near_duplicates(queries, references)
    assert MAX_HAMMING_DISTANCE in matches.distances
    assert matches.query_indices.tolist() == expected.tolist()
    assert matches.reference_indices.tolist() == distances.argmin(axis=1)[expected].tolist()
    assert matches.distances.tolist() == distances.min(axis=1)[expected].tolist()


def test_blank_images_and_empty_sets_match_nothing():
    signatures = compute_signatures([Image.new("L", (64, 64), level) for level in (0, 90, 255)])
    assert not signatures.any()
    empty = signatures[:0]
    for queries, references in [(signatures, signatures), (empty, signatures), (signatures, empty)]:
        assert len(find_near_duplicates(queries, references).query_indices) == 0


def test_signature_matches_the_stored_format():
    pixels = (np.arange(64 * 64) ** 2 % 251).astype(np.uint8).reshape(1, 64, 64)
    expected = bytes.fromhex(
        "847d316fdb67f6404f31406c7454a5af88284bced1a767b6c23a7e8b8c41b270"
        "fa0f4e688b27d0ec9f316bcec3a919d028901b3ced1b06ba7ee93d65cc41c558"
    )
    # Rounding differs between BLAS builds, and can flip a projection that is near zero.
    assert np.bitwise_count(compute_signature(pixels) ^ np.frombuffer(expected, np.uint8)).sum() < 3


def test_invalid_signatures_are_rejected():
    signatures = np.ones((2, SIGNATURE_BYTES), np.uint8)
    with pytest.raises(ValueError, match=r"references must be uint8 of shape \[count, 64\]"):
        find_near_duplicates(signatures, signatures[:, :32])
