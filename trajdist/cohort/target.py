"""The prediction target of a cohort, and the encoding of its labels.

An image's label is a vector of floats, with NaN for a missing value. It contains:

- binary, multiclass and ordinal: the index of the class or grade.
- multilabel and early warning: 0 or 1 for each finding or future event.
- regression: the value.
- survival: whether the event was observed, and the time until the event or the end of follow-up.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

TaskName = Literal[
    "binary", "multiclass", "multilabel", "ordinal", "regression", "survival", "early_warning"
]
Labels = NDArray[np.float32]  # [images, label_width]

BOOLEAN_CLASS_PAIRS = [
    ["0", "1"],
    ["no", "yes"],
    ["n", "y"],
    ["false", "true"],
    ["negative", "positive"],
]


class TargetSpec(NamedTuple):
    """A prediction task and the names of its classes, grades, findings or events."""

    task: str
    classes: list[str]
    finding: str | None = None  # the finding that was selected as a binary task's label

    @property
    def is_multilabel(self) -> bool:
        """Whether a label has an independent 0 or 1 for each of `classes`."""
        return self.task in ("multilabel", "early_warning")

    @property
    def is_early_warning(self) -> bool:
        """Whether each visit is labelled with the events that follow within a horizon."""
        return self.task == "early_warning"

    @property
    def is_regression(self) -> bool:
        """Whether a label is one continuous value."""
        return self.task == "regression"

    @property
    def is_survival(self) -> bool:
        """Whether a label is an event indicator and a duration."""
        return self.task == "survival"

    @property
    def is_categorical(self) -> bool:
        """Whether labels are classes, grades or findings, as opposed to values or times."""
        return self.task not in ("regression", "survival")

    @property
    def depends_on_time_unit(self) -> bool:
        """Whether labels are defined by durations, so that cohorts must share a time unit."""
        return self.task in ("survival", "early_warning")

    @property
    def positive_class(self) -> str | None:
        """The class whose probability a binary task predicts, and None for other tasks."""
        return self.classes[1] if self.task == "binary" else None

    @property
    def label_width(self) -> int:
        """The number of elements in one label."""
        return len(self.classes) if self.is_multilabel else 1 + (self.task == "survival")

    def is_compatible_with(self, other: "TargetSpec") -> bool:
        """Return whether labels are encoded identically for this target and for `other`.

        All pairs in `BOOLEAN_CLASS_PAIRS` count as the same two classes, and so do the spellings
        that `normalize_class_spelling` equates.
        """
        if not is_label_name_compatible(self.finding, other.finding):
            return False
        both_boolean = self.classes in BOOLEAN_CLASS_PAIRS and other.classes in BOOLEAN_CLASS_PAIRS
        names, other_names = (
            list(map(normalize_class_spelling, target.classes)) for target in (self, other)
        )
        return self.task == other.task and (both_boolean or names == other_names)

    def compute_class_mask(self, labels: Labels) -> NDArray[np.bool_]:
        """Return a mask of shape [labels, classes] of the classes or findings in each label."""
        return np.asarray(
            labels == 1 if self.is_multilabel else labels[:, :1] == np.arange(len(self.classes))
        )

    def format_labels(self, labels: Labels) -> list[str]:
        """Return each of `labels` as text: its class names or value, or "blank" if missing."""
        return [self._format_label(label) for label in labels]

    def _format_label(self, label: Labels) -> str:
        if np.isnan(label).all():
            return "blank"
        if self.is_multilabel:
            findings = [self.classes[class_index] for class_index in np.flatnonzero(label == 1)]
            return ", ".join(findings) or "no finding"
        return f"{label[0]:.4g}" if self.task == "regression" else self.classes[int(label[0])]

    def __str__(self) -> str:
        if self.finding:
            return f"the finding {self.finding!r}"
        return f"{self.task} with the classes {self.classes}" if self.classes else self.task


def normalize_class_spelling(name: str) -> str:
    """Remove case, spaces and underscores, which do not distinguish the classes of one cohort."""
    return name.casefold().replace(" ", "").replace("_", "")


def is_label_name_compatible(label_name: str | None, other_label_name: str | None) -> bool:
    """Return whether the names are equal, treating underscores as spaces, or one is unknown."""
    if not (label_name and other_label_name):
        return True
    return label_name.replace("_", " ").split() == other_label_name.replace("_", " ").split()


def describe_prediction(label_name: str | None, positive_class: str | None) -> list[str]:
    """Return sentences that state `label_name` and `positive_class`, omitting any that is None."""
    sentences = {
        f"The predicted label is {label_name!r}.": label_name,
        f"The positive class is {positive_class!r}.": positive_class,
    }
    return [sentence for sentence, value in sentences.items() if value is not None]


def get_time_unit(times_are_days: bool) -> str:
    """Return the plural noun for the unit of a cohort's times."""
    return "days" if times_are_days else "time units"


def describe_horizon(horizon: float | None, times_are_days: bool) -> list[str]:
    """Return a sentence that defines the labels of `data.horizon`, or none without a horizon."""
    if not horizon:
        return []
    unit = get_time_unit(times_are_days)
    return [
        f"A label is whether a later visit within {horizon:g} {unit} has the finding, which may be "
        "present already. Visits with a shorter follow-up are unlabelled."
    ]


def is_labelled(labels: Labels) -> NDArray[np.bool_]:
    """Return whether each row of `labels` has at least one value that is not NaN."""
    return np.asarray(~np.isnan(labels).all(axis=1))
