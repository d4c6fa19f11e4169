"""Detect copies of an image that were re-encoded or resized, from a 512-bit signature.

The signature is a SimHash (signs of fixed random projections) of a thumbnail's locally normalized
detail. Brightness, contrast and coarse shape are removed first. They are what distinct radiographs
have in common, and also what would make a reconstruction recognizable.

Signatures are stored, so any change to the constants of `compute_signature` is a format change.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trajdist.imaging.depth import Pixels

Signatures = NDArray[np.uint8]
IndexArray = NDArray[np.intp]

SIGNATURE_BYTES = 64
THUMBNAIL_SIZE = 64
FINE_SIGMA, COARSE_SIGMA, CONTRAST_SIGMA = 0.5, 0.8, 1.0  # in thumbnail pixels
CONTRAST_FLOOR = 1.2  # in grey levels; limits the amplification of compression noise
MIN_DETAIL_RMS = 0.001  # root mean square of the normalized detail

MAX_HAMMING_DISTANCE = 51  # in bits
MIN_IMAGE_SIZE = 32  # in pixels; below it, distinct images are as close as copies
KEY_BITS = 16
# Two signatures that match differ by at most one bit in at least one of this many keys.
KEY_COUNT = MAX_HAMMING_DISTANCE // 2 + 1
MAX_CANDIDATE_COUNT = 2**13  # pairs that are compared at once


class NearDuplicates(NamedTuple):
    """Parallel arrays with one element per matched query, in the order of the queries."""

    query_indices: IndexArray
    reference_indices: IndexArray
    distances: IndexArray


def compute_signature(pixels: Pixels) -> Signatures:
    """Compute the 512-bit SimHash of one image, for near-duplicate detection.

    Args:
        pixels: A cohort's stored image, of shape [1 or 3, size, size].

    Returns:
        An array of shape [SIGNATURE_BYTES]. It is all zero, and matches nothing, if the image has
        no detail to identify it by.
    """
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    thumbnail = np.asarray(
        image.convert("F").resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
    )
    detail = _apply_blur(thumbnail, FINE_SIGMA) - _apply_blur(thumbnail, COARSE_SIGMA)
    detail /= np.sqrt(_apply_blur(detail**2, CONTRAST_SIGMA) + CONTRAST_FLOOR**2)
    if np.sqrt(np.mean(detail**2)) < MIN_DETAIL_RMS:
        return np.zeros(SIGNATURE_BYTES, np.uint8)
    return np.packbits(_apply_random_projection(detail) > 0)


def compute_max_distance(image_size: int) -> int:
    """Return the largest Hamming distance of a match between images of side `image_size`.

    The limit is lower for images smaller than the thumbnail, because distinct ones differ less.
    """
    return MAX_HAMMING_DISTANCE * min(image_size, THUMBNAIL_SIZE) // THUMBNAIL_SIZE


def find_near_duplicates(
    queries: Signatures, references: Signatures, max_distance: int = MAX_HAMMING_DISTANCE
) -> NearDuplicates:
    """Find the nearest reference of each query that has one within `max_distance` bits.

    The search is exact. It uses multi-index hashing, and memory linear in the number of signatures.

    Args:
        queries: Signatures of shape [query_count, SIGNATURE_BYTES].
        references: Signatures of shape [reference_count, SIGNATURE_BYTES]. Of several at the same
            distance from a query, the first is returned.
        max_distance: At most `MAX_HAMMING_DISTANCE`.

    Raises:
        ValueError: If an argument has another shape or dtype.
    """
    for name, signatures in {"queries": queries, "references": references}.items():
        if signatures.dtype != np.uint8 or signatures.shape[1:] != (SIGNATURE_BYTES,):
            raise ValueError(
                f"{name} must be uint8 of shape [count, {SIGNATURE_BYTES}], but is "
                f"{signatures.dtype} of shape {list(signatures.shape)}"
            )
    # Without deduplication, many copies of one image would make the search quadratic.
    unique_queries, query_inverse = np.unique(queries, axis=0, return_inverse=True)
    unique_references, first_indices = np.unique(references, axis=0, return_index=True)
    has_detail = unique_references.any(axis=1)
    unique_references, first_indices = unique_references[has_detail], first_indices[has_detail]
    query_words = unique_queries.view(np.uint64)
    reference_words = unique_references.view(np.uint64)

    # A match is encoded as distance * stride + reference index, so that the minimum is the nearest.
    stride = len(references) + 1
    best_matches = np.full(len(unique_queries), (MAX_HAMMING_DISTANCE + 1) * stride)
    for query_indices, reference_indices in _iterate_candidates(unique_queries, unique_references):
        differences = query_words.take(query_indices, axis=0)
        differences ^= reference_words.take(reference_indices, axis=0)
        distances = np.einsum("ij->i", np.bitwise_count(differences), dtype=np.uint16)
        is_near = distances <= MAX_HAMMING_DISTANCE
        matches = distances[is_near].astype(np.intp) * stride
        matches += first_indices[reference_indices[is_near]]
        np.minimum.at(best_matches, query_indices[is_near], matches)
    best_distances, best_indices = np.divmod(best_matches[query_inverse], stride)
    matched_indices = np.flatnonzero((best_distances <= max_distance) & queries.any(axis=1))
    return NearDuplicates(
        matched_indices, best_indices[matched_indices], best_distances[matched_indices]
    )


def group_near_duplicates(
    signatures: Signatures, max_distance: int = MAX_HAMMING_DISTANCE
) -> IndexArray:
    """Return, for each signature, the lowest index in its connected component of matches.

    Args:
        signatures: An array of shape [count, SIGNATURE_BYTES].
        max_distance: The largest distance of a match, at most `MAX_HAMMING_DISTANCE`.
    """
    valid_indices = np.flatnonzero(signatures.any(axis=1))
    unique_signatures, first_indices, inverse = np.unique(
        signatures[valid_indices], axis=0, return_index=True, return_inverse=True
    )
    words = unique_signatures.view(np.uint64)
    component_ids = valid_indices[first_indices]
    pairs = [np.empty((2, 0), np.intp)]
    for left_indices, right_indices in _iterate_candidates(unique_signatures, unique_signatures):
        is_ordered = left_indices < right_indices
        left_indices, right_indices = left_indices[is_ordered], right_indices[is_ordered]
        differences = words.take(left_indices, axis=0) ^ words.take(right_indices, axis=0)
        distances = np.einsum("ij->i", np.bitwise_count(differences), dtype=np.uint16)
        if (is_near := distances <= max_distance).any():
            pairs.append(np.stack([left_indices[is_near], right_indices[is_near]]))
    left_indices, right_indices = np.unique(np.concatenate(pairs, axis=1), axis=1)
    while (component_ids[left_indices] != component_ids[right_indices]).any():
        np.minimum.at(component_ids, left_indices, component_ids[right_indices])
        np.minimum.at(component_ids, right_indices, component_ids[left_indices])
    group_ids = np.arange(len(signatures))
    group_ids[valid_indices] = component_ids[inverse]
    return group_ids


def _iterate_candidates(
    queries: Signatures, references: Signatures
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield batches of (query indices, reference indices) for the pairs that may match.

    The keys of a signature are its first `KEY_COUNT` 16-bit words. A pair is yielded once for each
    key in which it differs by at most one bit.
    """
    for key_index in range(KEY_COUNT):
        query_keys = queries.view(np.uint16)[:, key_index].astype(np.intp)
        reference_keys = references.view(np.uint16)[:, key_index]
        reference_order = np.argsort(reference_keys, kind="stable")
        bucket_sizes = np.bincount(reference_keys, minlength=2**KEY_BITS)
        bucket_ends = bucket_sizes.cumsum()
        for flipped_bit in (0, *(1 << bit for bit in range(KEY_BITS))):
            buckets = query_keys ^ flipped_bit
            candidate_counts = bucket_sizes[buckets]
            batch_indices = candidate_counts.cumsum() // MAX_CANDIDATE_COUNT
            boundaries = np.flatnonzero(np.diff(batch_indices)) + 1
            for query_indices in np.split(np.arange(len(queries)), boundaries):
                batch_counts = candidate_counts[query_indices]
                query_offsets = bucket_ends[buckets[query_indices]] - batch_counts.cumsum()
                offsets = query_offsets.repeat(batch_counts)
                reference_indices = reference_order[offsets + np.arange(len(offsets))]
                yield query_indices.repeat(batch_counts), reference_indices


def _apply_blur(values: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    """Apply a Gaussian blur to a thumbnail, with a standard deviation of `sigma` pixels."""
    matrix = _build_blur_matrix(sigma)
    return np.asarray(matrix @ values @ matrix.T)


@cache
def _build_blur_matrix(sigma: float) -> NDArray[np.float32]:
    """Build a Gaussian filter as a matrix, which is faster than a convolution at this size."""
    offsets = np.subtract.outer(np.arange(THUMBNAIL_SIZE), np.arange(THUMBNAIL_SIZE)) / sigma
    weights = np.exp(-(offsets**2) / 2) * (np.abs(offsets) < 5)  # subnormal weights are slow
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _apply_random_projection(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Apply a subsampled randomized Hadamard transform, with one output per signature bit."""
    weights, hadamard, output_indices = _build_projection()
    return np.asarray(hadamard @ (weights * values) @ hadamard).take(output_indices)


@cache
def _build_projection() -> tuple[NDArray[np.float32], NDArray[np.float32], IndexArray]:
    """Build the pixels' random signs, the Hadamard matrix, and the indices of the kept outputs.

    The signs are tapered toward the edges, whose padding and collimation distinct images share.
    SHAKE-256 generates them because NumPy does not guarantee its random streams across versions.
    """
    random_bytes = hashlib.shake_256(b"trajdist").digest(4 * THUMBNAIL_SIZE**2)
    random_values = np.frombuffer(random_bytes, "<u4").reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    indices = np.arange(THUMBNAIL_SIZE)
    taper = np.sqrt(np.sin(np.pi * (indices + 0.5) / THUMBNAIL_SIZE))
    weights = (-1.0) ** (random_values & 1) * np.outer(taper, taper)
    hadamard = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    output_indices = np.argsort(random_values, axis=None, kind="stable")[: 8 * SIGNATURE_BYTES]
    return weights.astype(np.float32), hadamard.astype(np.float32), output_indices
