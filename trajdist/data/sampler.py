"""Sampling of each step's patients, and of the shuffled control's donors. Ranks affect neither."""

from typing import override

import numpy as np
from numpy.typing import NDArray

from trajdist.cohort.index import CohortIndex, IntArray
from trajdist.data.rng import RandomStream, sample_uniform
from trajdist.errors import TrajdistError


class PatientSampler:
    """A sampler that selects every patient once per epoch, in a random order.

    Args:
        patients: The patient indices to sample from.
        batch_size: The number of patients per step.
        seed: The seed of each epoch's permutation.
        spans_epochs: Whether to fill an epoch's last batch from the next epoch. Otherwise that
            batch may be smaller.
    """

    def __init__(
        self, patients: IntArray, batch_size: int, seed: int, spans_epochs: bool = False
    ) -> None:
        self.patients, self.batch_size, self.seed = patients, batch_size, seed
        self.steps_per_epoch = -(-len(patients) // batch_size)
        self._epoch_length = len(patients) if spans_epochs else self.steps_per_epoch * batch_size
        self._cached_permutation = (-1, patients)

    def get_step_patients(self, step: int) -> dict[int, IntArray]:
        """Return the sorted patient indices of the zero-based `step`, keyed by their epoch."""
        start = step * self.batch_size
        end = start + self.batch_size
        patients_by_epoch = {}
        for epoch in range(start // self._epoch_length, (end - 1) // self._epoch_length + 1):
            offset = epoch * self._epoch_length
            permutation = self._get_epoch_permutation(epoch)
            patients_by_epoch[epoch] = np.sort(permutation[max(start - offset, 0) : end - offset])
        return patients_by_epoch

    def _get_epoch_permutation(self, epoch: int) -> IntArray:
        """Return `patients` in the random order of `epoch`. The latest result is cached."""
        if epoch != self._cached_permutation[0]:
            sort_keys = sample_uniform(RandomStream.ORDER, self.seed, epoch, self.patients)
            self._cached_permutation = (epoch, self.patients[np.argsort(sort_keys, kind="stable")])
        return self._cached_permutation[1]


class LabelStratifiedSampler(PatientSampler):
    """A sampler that gives labelled patients a fixed share of each step.

    The labelled and the unlabelled patients each have their own epochs. `steps_per_epoch` is that
    of the group whose epoch is longer.

    Args:
        patients: The patient indices to sample from.
        has_label: A mask of `patients`, with at least one true and one false value.
        labelled_share: The labelled fraction of a step, unless a group has too few patients for its
            part. The other group then fills the step as far as it can.
        batch_size: The number of patients per step.
        seed: The seed of each epoch's permutation.

    Raises:
        TrajdistError: If `batch_size` is 1.
    """

    def __init__(
        self,
        patients: IntArray,
        has_label: NDArray[np.bool_],
        labelled_share: float,
        batch_size: int,
        seed: int,
    ) -> None:
        if batch_size < 2:
            raise TrajdistError(
                "train.labelled_share needs two patients of a cohort per step. Raise "
                "train.batch_size."
            )
        super().__init__(patients, batch_size, seed)
        labelled_count, unlabelled_count = int(has_label.sum()), int((~has_label).sum())
        labelled_size = max(round(labelled_share * batch_size), batch_size - unlabelled_count, 1)
        labelled_size = min(labelled_size, labelled_count, batch_size - 1)
        unlabelled_size = min(batch_size - labelled_size, unlabelled_count)
        self.samplers = [
            PatientSampler(patients[mask], size, seed, spans_epochs=True)
            for mask, size in [(has_label, labelled_size), (~has_label, unlabelled_size)]
        ]
        self.steps_per_epoch = max(sampler.steps_per_epoch for sampler in self.samplers)

    @override
    def get_step_patients(self, step: int) -> dict[int, IntArray]:
        labelled, unlabelled = (sampler.get_step_patients(step) for sampler in self.samplers)
        shared_epochs = labelled.keys() & unlabelled.keys()
        merged = {epoch: np.union1d(labelled[epoch], unlabelled[epoch]) for epoch in shared_epochs}
        return labelled | unlabelled | merged


class ShuffledControlMapping:
    """A mapping from each training patient with a trajectory to a donor of similar row count.

    In the shuffled control, the trajectory branch encodes the donor's images instead of the
    patient's. Everything else is unchanged, including the label, so any remaining gain from
    alignment is not due to the patient's history.
    """

    def __init__(self, cohort: CohortIndex, patients: IntArray, seed: int) -> None:
        self.cohort = cohort
        self.row_counts = np.diff(cohort.patient_row_offsets)
        recipients = patients[cohort.has_trajectory[patients]]
        tie_breakers = sample_uniform(RandomStream.DONOR, seed, recipients)
        sorted_recipients = recipients[np.lexsort([tie_breakers, self.row_counts[recipients]])]
        self.donor_by_patient = np.arange(len(self.row_counts))
        self.donor_by_patient[sorted_recipients] = np.roll(sorted_recipients, -1)

    def get_donor_rows(self, rows: IntArray) -> IntArray:
        """Return the donor's row at the same offset as each of `rows`, or else the donor's last."""
        first_rows, patients = self.cohort.patient_row_offsets, self.cohort.patient_indices[rows]
        donors = self.donor_by_patient[patients]
        own_offsets = rows - first_rows[patients]
        last_offsets = self.row_counts[donors] - 1
        offsets = np.minimum(own_offsets, last_offsets)
        return np.asarray(first_rows[donors] + offsets)
