"""Detection of held-out patients, and copies of their images, among a model's exposures.

Messages cite row indices and never identifiers, because job logs are stored with a run.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajdist.artifacts.patient_matching import PatientIdentifier, match_identifiers
from trajdist.artifacts.provenance import Exposure, find_cohort
from trajdist.cohort.format import IDENTIFIERS_FILE
from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.imaging.near_duplicates import (
    MIN_IMAGE_SIZE,
    Signatures,
    compute_max_distance,
    find_near_duplicates,
)
from trajdist.ingest.tables.text import normalize_text

MAX_LISTED_ROWS = 3
NO_OVERLAP, NOT_CHECKED, DECLARED_DIFFERENT = "none", "not checked", "declared different"
OVERLAP_NOTES = {
    ("patient_overlap", NOT_CHECKED): (
        "Patient overlap was not checked, because a cohort or its identifiers.parquet is not "
        "readable. The model may have been trained on these patients."
    ),
    ("patient_overlap", DECLARED_DIFFERENT): (
        "Patient identifiers were not compared across patient namespaces, which declare "
        "different people."
    ),
    ("image_copies", NOT_CHECKED): "Re-encoded copies of training images were not searched for.",
}


@dataclass
class OverlapReport:
    """The result of comparing held-out patients with exposures.

    Attributes:
        errors: A message for each overlap that was found.
        are_patients_checked: False if the patients of some exposure could not be compared.
        are_copies_checked: False if the image signatures of some exposure could not be compared.
        has_other_namespace: Whether identifiers were skipped because the namespaces differ.
        missing_cohort_locations: The last known locations of cohorts that could not be opened.
    """

    errors: list[str] = field(default_factory=list)
    are_patients_checked: bool = True
    are_copies_checked: bool = True
    has_other_namespace: bool = False
    missing_cohort_locations: list[str] = field(default_factory=list)


def describe_patient_overlap(overlaps: Sequence[OverlapReport]) -> str:
    """Return the `patient_overlap` value of metrics.json, for `overlaps` that have no errors.

    It is "not checked" if any patients could not be compared, "declared different" if any were in
    another patient namespace, and otherwise "none".
    """
    if not all(overlap.are_patients_checked for overlap in overlaps):
        return NOT_CHECKED
    has_other_namespace = any(overlap.has_other_namespace for overlap in overlaps)
    return DECLARED_DIFFERENT if has_other_namespace else NO_OVERLAP


def describe_image_copies(overlaps: Sequence[OverlapReport]) -> str:
    """Return the `image_copies` value of metrics.json, for `overlaps` that have no errors.

    It is "not checked" if any image signatures could not be compared, and otherwise "none".
    """
    return NO_OVERLAP if all(overlap.are_copies_checked for overlap in overlaps) else NOT_CHECKED


def get_overlap_notes(results: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each comparison that `results` reports as not made."""
    return [note for (key, value), note in OVERLAP_NOTES.items() if results.get(key) == value]


class OverlapFinder:
    """A comparison of the patients in some splits of a cohort with a model's exposures.

    Args:
        cohort: The cohort that is scored.
        splits: Its held-out splits.
        search_locations: Further locations at which to look for cohorts that have moved.
        source_cohorts: Open cohorts, which are used for the exposures that have their fingerprints.
    """

    def __init__(
        self,
        cohort: Cohort,
        splits: Sequence[str],
        search_locations: Sequence[str],
        source_cohorts: Iterable[Cohort] = (),
    ) -> None:
        self.cohort, self.search_locations = cohort, search_locations
        self.split_description = f"the {' and '.join(splits)} split{'s' * (len(splits) > 1)}"
        self.patient_indices = np.concatenate(
            [cohort.get_split_patients(split) for split in splits]
        )
        self.source_cohorts: dict[str, Cohort | None] = {
            source.fingerprint: source for source in source_cohorts
        }

    def find_overlap(
        self, exposures: Iterable[Exposure], should_search_copies: bool = True
    ) -> OverlapReport:
        """Report the held-out patients that are also in `exposures`.

        An exposure of the same cohort is compared by patient index. One of another cohort is
        compared by identifier and, if `should_search_copies` is set, by image signature.
        """
        overlap = OverlapReport()
        for exposure in exposures if len(self.patient_indices) else ():
            if exposure.patients is None:
                overlap.are_patients_checked = overlap.are_copies_checked = False
                if exposure.fingerprint:  # otherwise `location` is a run directory
                    overlap.missing_cohort_locations.append(exposure.location)
            elif exposure.fingerprint == self.cohort.fingerprint:
                is_shared = np.isin(self.patient_indices, exposure.patients)
                overlap.errors += self._describe_shared_patients(is_shared, exposure)
            elif len(exposure.patients):
                self._compare_identifiers(exposure, exposure.patients, overlap)
                if not self._can_compare_signatures(exposure):
                    overlap.are_copies_checked = False
                elif should_search_copies:
                    self._compare_signatures(exposure, exposure.patients, overlap)
        overlap.errors = list(dict.fromkeys(overlap.errors))
        return overlap

    @cached_property
    def identifiers(self) -> list[PatientIdentifier] | None:
        """The identifiers of the held-out patients, or None if their table is unreadable."""
        return _read_identifiers(self.cohort, self.patient_indices)

    @cached_property
    def signatures(self) -> Signatures:
        """The image signatures of the held-out patients' rows."""
        return self.cohort.load_signatures(self.patient_indices)

    def _open_source_cohort(self, exposure: Exposure) -> Cohort | None:
        """Return the cohort of `exposure`, or None if it is not found. The result is cached."""
        if exposure.fingerprint not in self.source_cohorts:
            locations = [exposure.location, *self.search_locations]
            self.source_cohorts[exposure.fingerprint] = find_cohort(exposure.fingerprint, locations)
        return self.source_cohorts[exposure.fingerprint]

    def _compare_identifiers(
        self, exposure: Exposure, patient_indices: IntArray, overlap: OverlapReport
    ) -> None:
        """Match held-out identifiers with the exposed `patient_indices`, and update `overlap`.

        Cohorts with different patient namespaces are not compared.
        """
        source = self._open_source_cohort(exposure)
        if source is None:
            overlap.missing_cohort_locations.append(exposure.location)
        elif _get_namespace(source) != _get_namespace(self.cohort):
            overlap.has_other_namespace = True
            return
        source_identifiers = _read_identifiers(source, patient_indices) if source else None
        if source_identifiers is None or self.identifiers is None:
            overlap.are_patients_checked = False
            return
        is_shared = np.array(match_identifiers(self.identifiers, source_identifiers))
        overlap.errors += [
            f"{message} If equal identifiers are different people, as in two hospitals, pack one "
            'cohort with --patient-namespace NAME, or set "patient_namespace" in its index.json.'
            for message in self._describe_shared_patients(is_shared, exposure)
        ]

    def _describe_shared_patients(
        self, is_shared: NDArray[np.bool_], exposure: Exposure
    ) -> Iterator[str]:
        """Yield one error message if `is_shared` [held-out patients] has any true element."""
        if is_shared.any():
            first_rows = self.cohort.patient_row_offsets[self.patient_indices[is_shared]]
            yield (
                f"{is_shared.sum()} of the {len(is_shared)} patients in {self.split_description} "
                f"{_format_row_indices(first_rows)} are also among the {_describe_role(exposure)} "
                f"patients of {exposure.location}."
            )

    def _can_compare_signatures(self, exposure: Exposure) -> bool:
        """Return whether both sides support copy detection, or `self.cohort` has no images."""
        if not self.cohort.header.channels:
            return True
        if not self.cohort.header.detect_copies or self.cohort.header.size < MIN_IMAGE_SIZE:
            return False
        if exposure.signatures is not None:
            return True
        source = self._open_source_cohort(exposure)
        return source is not None and source.header.detect_copies

    def _compare_signatures(
        self, exposure: Exposure, patient_indices: IntArray, overlap: OverlapReport
    ) -> None:
        """Search the images of `exposure` for copies of held-out ones, and update `overlap`."""
        if not self.cohort.header.channels:
            return
        references = exposure.signatures
        if references is None and (source := self._open_source_cohort(exposure)):
            try:
                references = source.load_signatures(patient_indices)
            except TrajdistError:  # its shards are no longer readable
                references = None
        if references is None:
            overlap.are_copies_checked = False
            return
        max_distance = compute_max_distance(self.cohort.header.size)
        matches = find_near_duplicates(self.signatures, references, max_distance).query_indices
        if len(matches):
            rows = self.cohort.get_patient_rows(self.patient_indices)[matches]
            overlap.errors.append(
                f"{len(matches)} images in {self.split_description} "
                f"{_format_row_indices(rows)} are re-encoded copies "
                f"of {_describe_role(exposure)} images of {exposure.location}. Leave them out or, "
                "if they are distinct images, pack with --no-detect-copies."
            )


def _get_namespace(cohort: Cohort) -> str:
    """Return the cohort's normalized `patient_namespace`, or "" if it has none."""
    return normalize_text(cohort.header.patient_namespace or "")


def _read_identifiers(cohort: Cohort, patient_indices: IntArray) -> list[PatientIdentifier] | None:
    """Return the identifiers of `patient_indices`, or None if their table is unreadable."""
    if not cohort.can_read_table(IDENTIFIERS_FILE):
        return None
    return cohort.read_patient_identifiers(patient_indices)


def _describe_role(exposure: Exposure) -> str:
    return "training" if exposure.role == "trained" else "validation"


def _format_row_indices(row_indices: IntArray) -> str:
    """Format the first `MAX_LISTED_ROWS` indices, as in `(index rows 1, 5, 9, ...)`."""
    listed = ", ".join(map(str, row_indices[:MAX_LISTED_ROWS].tolist()))
    return f"(index rows {listed}{', ...' * (len(row_indices) > MAX_LISTED_ROWS)})"
