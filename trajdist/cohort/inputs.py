"""The tabular inputs that an early warning model receives at each visit, besides the images."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trajdist.errors import raise_if_errors
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

# A model's name for a rare category. Categories are lower case, so it cannot equal one.
REDACTED_CATEGORY = "REDACTED"


class TabularInputs(NamedTuple):
    """The measurements and static attributes of each row of a cohort."""

    names: list[str]  # each is a numeric column's name, or COLUMN=CATEGORY for a 0/1 indicator
    values: NDArray[np.float32]  # [rows, inputs]: the latest value up to the visit, or NaN
    measurement_ages: NDArray[np.float32]  # [rows, inputs]: the time since that measurement

    def stack_rows(self, row_indices: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return an array of shape [rows, 2, inputs] with the values, then the measurement ages."""
        return np.stack([self.values[row_indices], self.measurement_ages[row_indices]], axis=1)

    def has_matching_names(self, model_input_names: list[str]) -> bool:
        """Return whether `model_input_names` equals `names`, apart from redacted categories."""
        return len(model_input_names) == len(self.names) and all(
            model_name in (name, redact_category(name))
            for model_name, name in zip(model_input_names, self.names, strict=True)
        )

    def align_columns(self, model_input_names: list[str], source_name: str) -> "TabularInputs":
        """Return these inputs in the order of a model's inputs.

        A category of the model that is absent here is 0 in each row where its column has a value.
        The model ignores its redacted categories, so a column may have as many categories that are
        unknown to the model as the model has redacted ones. Those are dropped with a warning.

        Args:
            model_input_names: The names of the model's inputs.
            source_name: Names the source of these inputs in messages.

        Raises:
            TrajdistError: If the columns differ from the model's, or have unknown categories.
        """
        if model_input_names == self.names:
            return self
        column_indices = {_get_column_name(name): index for index, name in enumerate(self.names)}
        expected_columns = set(map(_get_column_name, model_input_names))
        missing_columns = sorted(expected_columns - column_indices.keys())
        error_messages = [f"the data has no input {column!r}" for column in missing_columns]
        # Extra columns would change the checksums that identify the model's training series.
        extra_columns = sorted(column_indices.keys() - expected_columns)
        error_messages += [f"the model has no input {column!r}" for column in extra_columns]
        has_values = np.asarray(~np.isnan(self.values).all(axis=0))
        unknown_names = [
            name
            for name, has_value in zip(self.names, has_values, strict=True)
            if _get_column_name(name) in expected_columns
            and name not in model_input_names
            and has_value
        ]
        error_messages += _find_category_conflicts(unknown_names, model_input_names)
        raise_if_errors(f"the inputs of {source_name} differ from the model's", error_messages)
        if unknown_names:
            logger.warning(
                f"{source_name} has {unknown_names}, which the model treats as rare categories."
            )
        # An absent category takes its missing values and ages from another category of its column.
        name_indices = column_indices | {name: index for index, name in enumerate(self.names)}
        source_indices = [
            name_indices.get(name, name_indices[_get_column_name(name)])
            for name in model_input_names
        ]
        is_present = np.isin(model_input_names, self.names)
        values = self.values[:, source_indices] * is_present
        return TabularInputs(model_input_names, values, self.measurement_ages[:, source_indices])


def redact_category(input_name: str) -> str:
    """Return `COLUMN=REDACTED` for `COLUMN=CATEGORY`, and a numeric input's name unchanged."""
    if "=" not in input_name:
        return input_name
    return f"{_get_column_name(input_name)}={REDACTED_CATEGORY}"


def _find_category_conflicts(unknown_names: list[str], model_input_names: list[str]) -> list[str]:
    """Return an error message for each of `unknown_names` that cannot be a redacted category.

    That is the case if it is numeric, or if its column has more unknown names than the model has
    redacted categories.
    """
    unknown_counts = Counter(map(_get_column_name, unknown_names))
    error_messages = []
    for name in unknown_names:
        column = _get_column_name(name)
        is_numeric = name == column
        if is_numeric or unknown_counts[column] > model_input_names.count(redact_category(name)):
            known_names = [
                model_name
                for model_name in model_input_names
                if _get_column_name(model_name) == column
            ]
            error_messages.append(f"the data has {name}, but the model has only {known_names}")
    return error_messages


def _get_column_name(input_name: str) -> str:
    return input_name.partition("=")[0]
