"""Match a cohort's classes by name to those of a model or of another cohort."""

import shlex

import numpy as np

from trajdist.cohort.index import CohortIndex
from trajdist.cohort.target import (
    BOOLEAN_CLASS_PAIRS,
    TargetSpec,
    is_label_name_compatible,
    normalize_class_spelling,
)


def align_class_order(cohort: CohortIndex, target: TargetSpec) -> None:
    """Re-encode the labels of `cohort` in memory, if it has the classes of `target` in any order.

    Otherwise the cohort is unchanged. Grades are never reordered, and neither are two classes whose
    names are codes such as 0 and 1, since their order is all that states their meaning.
    """
    actual = cohort.target
    names, expected_names = (
        list(map(normalize_class_spelling, spec.classes)) for spec in (actual, target)
    )
    if actual.task != target.task or actual.task == "ordinal" or names == expected_names:
        return
    if sorted(names) != sorted(expected_names) or len(set(names)) < len(names):
        return
    if actual.task == "binary" and any(map(_is_code, names)):
        return
    source_indices = [names.index(name) for name in expected_names]
    cohort.target = actual._replace(classes=target.classes)
    if not actual.is_multilabel:
        new_indices = np.append(np.argsort(source_indices), np.nan).astype(np.float32)
        cohort.labels = new_indices[np.nan_to_num(cohort.labels, nan=-1).astype(int)]
        return
    cohort.labels = cohort.labels[:, source_indices]
    if cohort.times_until_events is not None:
        cohort.times_until_events = cohort.times_until_events[:, source_indices]


def suggest_pack_options(actual: TargetSpec, expected: TargetSpec) -> str:
    """Return a sentence with the options of `pack` that give `actual` the classes of `expected`."""
    if actual.is_early_warning or expected.is_early_warning:
        return "Pack it with the same --horizon, and with event columns of the same names."
    if not is_label_name_compatible(actual.finding, expected.finding):
        option = shlex.quote(f"{actual.finding}={expected.finding}")
        return f"If both are the same finding, pack it with --finding {option}."
    is_pairable = actual.task == expected.task and len(actual.classes) == len(expected.classes)
    if is_pairable and actual.task in ("binary", "ordinal") and not actual.finding:
        return _suggest_positional_mapping(actual, expected)
    unknown_names = _find_unmatched_classes(actual, expected)
    absent_names = _find_unmatched_classes(expected, actual)
    like_option = "--like RUN, which takes the task and the classes from that run"
    is_comparable = actual.is_categorical and expected.is_categorical
    if not (is_comparable and unknown_names and absent_names) or actual.finding or expected.finding:
        return f"Pack it with {like_option}."
    if len(unknown_names) == len(absent_names) == 1:
        options = _format_map_options({unknown_names[0]: absent_names[0]})
        return f"If those are the same class, pack it with {options}. Otherwise use {like_option}."
    options = _format_map_options(dict.fromkeys(unknown_names, "CLASS"))
    return f"Pack it with {options}, where CLASS is one of {absent_names}, and with {like_option}."


def _suggest_positional_mapping(actual: TargetSpec, expected: TargetSpec) -> str:
    """Return the suggestion for two classes, or for grades, which correspond by their order."""
    option_name, value = "--positive", expected.classes[1]
    if expected.task == "ordinal":
        option_name, value = "--grades", ",".join(expected.classes)
    order_option = f"{option_name} {shlex.quote(value)}"
    renames = {
        name: expected_name
        for name, expected_name in zip(actual.classes, expected.classes, strict=True)
        if normalize_class_spelling(name) != normalize_class_spelling(expected_name)
    }
    meanings = " and ".join(f"{name!r} means {new_name!r}" for name, new_name in renames.items())
    sentence = (
        f"If {meanings}, pack it with {_format_map_options(renames)} {order_option} (instead of "
        f"any other {option_name})."
    )
    if not _find_unmatched_classes(actual, expected):
        sentence += f" If equal names mean the same, pack it with {order_option} alone."
    return sentence


def _find_unmatched_classes(target: TargetSpec, other: TargetSpec) -> list[str]:
    """Return the classes of `target` that `other` does not have in any spelling."""
    other_names = set(map(normalize_class_spelling, other.classes))
    return [name for name in target.classes if normalize_class_spelling(name) not in other_names]


def _format_map_options(renames: dict[str, str]) -> str:
    return " ".join(f"--map {shlex.quote(f'{old}={new}')}" for old, new in renames.items())


def _is_code(name: str) -> bool:
    """Return whether `name` has no letter, or is a word such as `yes`."""
    return not any(map(str.isalpha, name)) or any(name in pair for pair in BOOLEAN_CLASS_PAIRS)
