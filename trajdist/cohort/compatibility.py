"""Check that a cohort's pixels and labels are compatible with a model or another cohort."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trajdist.cohort.class_matching import suggest_pack_options
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import TargetSpec, is_label_name_compatible, is_labelled
from trajdist.imaging.depth import DepthMapping


class DepthUsage(NamedTuple):
    """The depth mapping of a cohort, or of a model's training images."""

    depth_mapping: DepthMapping
    depends_on_mapping: bool | None  # whether any image does; None if it was not recorded


def get_depth_usage(cohort: Cohort) -> DepthUsage:
    """Return the depth mapping of `cohort`, and whether any of its images depends on it."""
    header = cohort.header
    return DepthUsage(header.depth_mapping, header.depends_on_mapping if header.channels else False)


def select_depth_usage(usages: Iterable[DepthUsage]) -> DepthUsage:
    """Return the first of `usages` whose images may depend on the mapping, or else the first."""
    return min(usages, key=lambda usage: usage.depends_on_mapping is False)


def find_depth_conflicts(
    actual: DepthUsage, expected: DepthUsage, source_name: str
) -> Iterator[str]:
    """Yield an error message if images converted as `actual` are incompatible with `expected`.

    A cohort that does not record whether its images depend on the mapping is accepted, unless the
    images of `expected` are known to depend on it.

    Args:
        actual: The usage of the cohort that is checked.
        expected: The usage that it must match.
        source_name: Names the source of `expected` in the message, such as "the model".
    """
    if actual.depth_mapping == expected.depth_mapping:
        return
    is_unknown = actual.depends_on_mapping is None
    if actual.depends_on_mapping or (is_unknown and expected.depends_on_mapping):
        yield (
            f"the cohort {'may have' if is_unknown else 'has'} images of more than 8 bits, "
            f"converted with the depth mapping {actual.depth_mapping}, but {source_name} uses "
            f"{expected.depth_mapping}. Pack it with --depth-mapping {expected.depth_mapping}."
        )


def find_target_conflicts(cohort: Cohort, target: TargetSpec, owner: str) -> Iterator[str]:
    """Yield an error message, with the options that resolve it, if the labels are not `target`'s.

    An unlabelled cohort suits any target except early warning. Callers must first call
    `class_matching.align_class_order`, or else the same classes in another order are a conflict.

    Args:
        cohort: The cohort that is checked.
        target: The task and the classes that it must have.
        owner: Names the source of `target` in the message, such as "the model".
    """
    actual = cohort.target
    has_targets = (
        actual.is_early_warning or target.is_early_warning or is_labelled(cohort.labels).any()
    )
    if has_targets and not actual.is_compatible_with(target):
        remedy = suggest_pack_options(actual, target)
        yield f"its task is {actual}, but that of {owner} is {target}. {remedy}"


def find_label_conflicts(
    cohort: Cohort, expected_label_name: str | None, source_name: str
) -> Iterator[str]:
    """Yield an error message if the label name of `cohort` differs from `expected_label_name`.

    Nothing is yielded if `cohort` is unlabelled or either name is None. `source_name` names the
    source of `expected_label_name` in the message, such as "the model".
    """
    is_compatible = is_label_name_compatible(cohort.label_name, expected_label_name)
    if cohort.has_label.any() and not is_compatible:
        yield (
            f"the cohort has the label {cohort.label_name!r}, but {source_name} has "
            f"{expected_label_name!r}. If both are the same label, pack the cohort with "
            f"--label-name {expected_label_name!r}."
        )


def describe_unchecked_label(cohort: Cohort, model_label_name: str | None) -> Iterator[str]:
    """Yield a note if the model or `cohort` stores no label name, which prevents a comparison.

    Nothing is yielded for a multilabel, early-warning or unlabelled cohort.
    """
    if cohort.target.is_multilabel or not cohort.has_label.any():
        return  # findings and events are compared by their class names
    if model_label_name is None:
        expected_label = repr(cohort.label_name) if cohort.label_name else "this cohort's label"
        yield (
            "The label was not checked, because the model stores no label name. Confirm that it "
            f"was trained to predict {expected_label}."
        )
    elif cohort.label_name is None:
        yield (
            "The label was not checked, because the cohort stores no label name. Confirm that its "
            f"label is {model_label_name!r}."
        )
