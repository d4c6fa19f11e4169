"""Parse one or several label columns into a task, its classes and each row's label."""

import re
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from trajdist.cohort.class_matching import suggest_pack_options
from trajdist.cohort.target import BOOLEAN_CLASS_PAIRS, TargetSpec, TaskName
from trajdist.errors import TrajdistError, find_closest_match
from trajdist.ingest.manifest.class_names import (
    BOOLEAN_WORD_VALUES,
    MAX_CLASS_COUNT,
    get_class_sort_key,
    infer_positive_class,
    is_integer_text,
    normalize_class_name,
    read_class_names,
    validate_and_sort_classes,
)
from trajdist.ingest.manifest.finding_lists import (
    find_list_separator,
    has_python_lists,
    parse_finding_lists,
)
from trajdist.ingest.manifest.label_syntax import (
    extract_code,
    parse_coded_value,
    parse_python_list,
)
from trajdist.ingest.manifest.missing_labels import check_unknowns_declared, clear_missing_codes
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import (
    Cells,
    map_unique_values,
    normalize_cell,
    normalize_column_name,
)
from trajdist.ingest.tables.times import read_numbers

MAX_ABSOLUTE_VALUE = 1e15


class Labels(NamedTuple):
    """The task, its classes and each row's label."""

    task: TaskName
    classes: list[str]
    values: pd.DataFrame  # one column, or one per finding; NaN if unlabelled
    finding: str | None = None
    name: str | None = None  # what is predicted, before any --label-name


def build_binary_labels(values: Cells, finding: str | None = None) -> Labels:
    """Wrap a column of 0, 1 and NaN as the labels of a binary task."""
    return Labels("binary", ["0", "1"], values.astype(float).to_frame(), finding)


def normalize_label_name(name: str) -> str:
    """Normalize a column or finding name: `Pleural_Effusion` becomes `pleural effusion`."""
    return " ".join(normalize_cell(name).replace("_", " ").split())


def apply_label_name(labels: Labels, label_name: str | None) -> Labels:
    """Rename what `labels` predict to the value of --label-name, if it was given."""
    if label_name is None:
        return labels
    name = normalize_label_name(label_name)
    if labels.task in ("multilabel", "early_warning"):
        raise TrajdistError(
            f"--label-name names one label, but this cohort predicts each of {labels.classes}"
        )
    return labels._replace(name=name, finding=labels.finding and name)


def check_model_target(labels: Labels, options: PackOptions) -> None:
    """Raise `TrajdistError` if `labels` or --positive contradict the --like model's classes."""
    expected = options.target
    if not expected or not expected.is_categorical or labels.values.isna().all(axis=None):
        return
    actual = TargetSpec(labels.task, labels.classes, labels.finding)
    if not actual.is_compatible_with(expected):
        remedy = "--map recodes a value, and --finding NAME=ALIAS renames a finding."
        if actual.task == expected.task == "binary" and not actual.finding:
            remedy = suggest_pack_options(actual, expected)
        raise TrajdistError(
            f"the labels are {actual}, but the model of --like predicts {expected}. {remedy}"
        )
    if options.positive and _find_class(options.positive, labels.classes) != actual.positive_class:
        raise TrajdistError(
            f"--positive {options.positive} contradicts --like, whose positive class is "
            f"{expected.positive_class!r}"
        )


def read_labels(table: Table, columns: list[Cells], options: PackOptions) -> Labels:
    """Parse the label `columns` into a task, its classes and each row's label.

    Coded missing values such as `9: unknown` become unlabelled, and invalid cells are reported to
    `table`. The result's `name` is that of the selected finding or of the single label column.
    """
    cleared_columns = [clear_missing_codes(table, cells) for cells in columns]
    if options.target and options.target.finding and not options.finding:
        names = set(map(_normalize_class_cell, cleared_columns[0].unique())) - {""}
        if len(columns) > 1 or not names <= BOOLEAN_WORD_VALUES.keys():
            options = replace(options, finding=options.target.finding)
    labels = _parse_columns(table, cleared_columns, options)
    has_column_name = len(columns) == 1 and labels.task != "multilabel"
    column_name = table.remove_qualifier(str(columns[0].name))
    name = normalize_label_name(column_name) if has_column_name else None
    return labels._replace(name=labels.finding or name)


def _parse_columns(table: Table, columns: list[Cells], options: PackOptions) -> Labels:
    """Parse `columns` with the parser that `options` and the syntax of the cells select."""
    if len(columns) == 1:
        check_unknowns_declared(columns[0], options)
    if options.grades or options.task in ("ordinal", "regression"):
        if len(columns) > 1 or options.finding:
            raise TrajdistError(
                "ordinal and regression tasks take one --label, and no --finding"
                + ". For one column per visit, use --unpivot." * (len(columns) > 1)
            )
        if options.task == "regression":
            return _parse_regression_labels(table, columns[0], options)
        return _parse_ordinal_labels(table, columns[0], options)
    if options.task == "survival":
        return _parse_event_status_labels(table, columns, options)
    if len(columns) > 1:
        table.report.notes.append("Each label column is a finding, and a blank is unknown.")
        return _build_finding_labels(table, _parse_boolean_columns(table, columns), options)
    cells = columns[0]
    if has_python_lists(cells, options):
        table.report.notes.append(f"{cells.name!r} lists findings, as Python lists.")
        is_list = map_unique_values(cells, lambda text: parse_python_list(text) is not None)
        is_malformed = ~is_list & cells.str.contains(r"[\[\]{}|;,]")
        table.reject_rows(
            cells[is_malformed], f"{cells.name!r} contains Python lists, but this is not one"
        )
        cells = cells.mask(is_malformed, "")
        indicators = parse_finding_lists(cells, lambda text: parse_python_list(text) or [text])
        return _build_finding_labels(table, indicators, options)
    if separator := find_list_separator(cells, options):
        table.report.notes.append(f"{cells.name!r} lists findings, separated by {separator!r}.")
        indicators = parse_finding_lists(
            cells, lambda text: [item.strip("[]'\" ") for item in text.split(separator)]
        )
        return _build_finding_labels(table, indicators, options)
    return _parse_class_labels(table, cells, options)


def _parse_boolean_columns(table: Table, columns: list[Cells]) -> pd.DataFrame:
    """Return a column of 0, 1 and NaN for each of `columns`, and report non-boolean cells."""
    indicators = {}
    for cells in columns:
        names = map_unique_values(cells, _normalize_class_cell)
        values = names.map(BOOLEAN_WORD_VALUES).astype(float)
        table.reject_rows(
            cells[values.isna() & (cells != "")],
            f"{cells.name!r} must be 0 or 1, or no or yes (--missing declares a missing value, and "
            "--map recodes a value)",
        )
        indicators[normalize_cell(table.remove_qualifier(str(cells.name)))] = values
    return pd.DataFrame(indicators).sort_index(axis=1)


def _build_finding_labels(
    table: Table, finding_indicators: pd.DataFrame, options: PackOptions
) -> Labels:
    """Build labels from `finding_indicators`, which has one 0/1 column per finding.

    They are binary with --finding, multiclass with --task multiclass, and otherwise multilabel. For
    multiclass, rows without exactly one finding are reported to `table`.
    """
    if options.target and options.target.task in ("multilabel", "multiclass"):
        finding_indicators = _align_findings(table, finding_indicators, options)
    findings = list(finding_indicators.columns)
    if options.positive:
        raise TrajdistError("--positive requires two classes. Select a finding with --finding.")
    if options.finding:
        requested_name, _, alias = options.finding.partition("=")
        finding = _select_finding(requested_name, findings)
        return build_binary_labels(
            finding_indicators[finding], normalize_label_name(alias or finding)
        )
    if options.task == "multiclass":
        finding_counts = finding_indicators.sum(axis=1, min_count=1)
        message = "for --task multiclass, a row must have exactly one finding, but this has"
        table.reject_rows(
            finding_counts[finding_counts.notna() & (finding_counts != 1)].map("{:.0f}".format),
            message,
        )
        class_indices = pd.Series(
            finding_indicators.fillna(0).to_numpy().argmax(axis=1), finding_indicators.index
        )
        return Labels("multiclass", findings, class_indices.where(finding_counts == 1).to_frame())
    if options.task == "binary" or len(findings) < 2:
        raise TrajdistError(f"for a binary task, select one of {findings} with --finding")
    return Labels("multilabel", findings, finding_indicators)


def _align_findings(table: Table, indicators: pd.DataFrame, options: PackOptions) -> pd.DataFrame:
    """Return the columns of the findings of the --like model. One that the table lacks is NaN."""
    expected_names = options.target.classes if options.target else []
    spellings = {normalize_column_name(name): name for name in expected_names}
    indicators = indicators.rename(
        columns=lambda name: spellings.get(normalize_column_name(name), name)
    )
    absent_names = [name for name in expected_names if name not in indicators]
    if absent_names == expected_names:
        raise TrajdistError(f"the labels have none of the findings of --like: {expected_names}")
    if absent_names:
        table.report.notes.append(f"No row has the findings {absent_names}, which are unlabelled.")
    if other_names := [name for name in indicators.columns if name not in expected_names]:
        table.report.notes.append(f"The model does not predict {other_names}, which are ignored.")
    return indicators.reindex(columns=expected_names)


def _select_finding(requested_name: str, findings: list[str]) -> str:
    """Return the one of `findings` that matches `requested_name` after normalization.

    Raises:
        TrajdistError: If none matches, or a finding such as `a/b` has `requested_name` as a part.
    """
    expected = normalize_column_name(requested_name)
    for name in findings:
        parts = re.split(r"[/+&;,]", name)
        if len(parts) > 1 and expected in map(normalize_column_name, parts):
            raise TrajdistError(f"{name!r} looks like a list. Name its --label-separator.")
    for name in findings:
        if normalize_column_name(name) == expected:
            return name
    message = f"no label has the --finding {requested_name!r}"
    if findings:
        closest_name = find_closest_match(normalize_cell(requested_name), findings)
        message += f"; the closest match is {closest_name!r}"
    raise TrajdistError(message)


def _parse_class_labels(table: Table, cells: Cells, options: PackOptions) -> Labels:
    """Parse one class name per cell into binary or multiclass labels.

    In a binary task, the positive class gets index 1. It is --positive, or else inferred from the
    names. If the names do not determine it, this raises `TrajdistError`.
    """
    names = read_class_names(table, cells, allow_mixed_types=bool(options.task))
    classes = sorted(validate_and_sort_classes(names.dropna()), key=get_class_sort_key)
    target = options.target
    if target and target.task != "survival" and target.classes not in BOOLEAN_CLASS_PAIRS:
        indices = {normalize_column_name(name): index for index, name in enumerate(target.classes)}
        class_indices = names.dropna().map(normalize_column_name).map(indices).astype(float)
        table.reject_rows(
            cells[class_indices.index[class_indices.isna()]],
            f"this is not one of the classes of --like, {target.classes} (--map recodes a value)",
        )
        return Labels(
            options.task or "multiclass",
            target.classes,
            class_indices.reindex(cells.index).to_frame(),
        )
    if set(classes) <= BOOLEAN_WORD_VALUES.keys():
        pair = next(
            (pair for pair in BOOLEAN_CLASS_PAIRS if {*classes} <= {*pair}), BOOLEAN_CLASS_PAIRS[0]
        )
        names = names.map({word: pair[int(value)] for word, value in BOOLEAN_WORD_VALUES.items()})
        classes = pair
    for synonyms in zip(*BOOLEAN_CLASS_PAIRS, strict=True):
        if len(spellings := [name for name in classes if name in synonyms]) > 1:
            raise TrajdistError(f"the labels {spellings} look like one class. Use one spelling.")
    if len(classes) == 1:
        raise TrajdistError(f"every label is {classes[0]!r}, and a task needs two classes")
    for pair in BOOLEAN_CLASS_PAIRS[1:]:  # 0 and 1 are also the first two of several classes
        if not options.task and set(pair) < set(classes):
            raise TrajdistError(
                f"{cells.name!r} has {sorted(set(classes) - set(pair))} besides {pair}. Declare "
                "missing values with --missing or, if all are classes, give --task multiclass."
            )
    task = options.task or ("binary" if len(classes) == 2 else "multiclass")
    if task == "binary" and len(classes) > 2:
        raise TrajdistError(
            f"a binary task has two classes, but the labels are {classes}. Use --finding."
        )
    if options.positive:
        positive = _find_class(options.positive, classes)
        if task != "binary" or positive is None:
            raise TrajdistError(f"--positive must be one of two classes; the labels are {classes}")
    elif task == "binary" and (positive := infer_positive_class(classes)) is None:
        raise TrajdistError(
            f"specify with --positive which of {classes} is the positive class of {cells.name!r}: "
            "the finding or event whose probability is predicted"
        )
    if task == "binary":
        classes = sorted(classes, key=lambda name: name == positive)
    class_indices = names.map({name: index for index, name in enumerate(classes)})
    return Labels(task, classes, class_indices.astype(float).to_frame())


def _find_class(text: str, classes: list[str]) -> str | None:
    """Return the one class that `text` names, or None if there is no unique match.

    If no whole name matches, `text` may be either part of a class named `CODE: description`.
    """
    expected = normalize_column_name(_normalize_class_cell(text))
    matches = [name for name in classes if normalize_column_name(name) == expected]
    if not matches:
        for name in classes:
            if expected in map(normalize_column_name, parse_coded_value(name) or ()):
                matches.append(name)
    return matches[0] if len(matches) == 1 else None


def _parse_regression_labels(table: Table, cells: Cells, options: PackOptions) -> Labels:
    """Parse numbers or the codes of coded values, and report those beyond `MAX_ABSOLUTE_VALUE`."""
    values = read_numbers(table, map_unique_values(cells, extract_code), options)
    table.reject_rows(
        cells[values.abs() > MAX_ABSOLUTE_VALUE],
        f"the absolute value must be at most {MAX_ABSOLUTE_VALUE:g}",
    )
    return Labels("regression", [], values.to_frame())


def _parse_event_status_labels(table: Table, columns: list[Cells], options: PackOptions) -> Labels:
    """Parse one column into binary labels that are 1 if the event was observed.

    Classes such as `died` and `survived` require --positive, so that sort order never decides.
    """
    status = _parse_class_labels(table, columns[0], replace(options, task=None))
    if len(columns) > 1 or status.task != "binary":
        raise TrajdistError("for --task survival, the label has two values: an event, or censoring")
    if status.classes not in BOOLEAN_CLASS_PAIRS and not options.positive:
        raise TrajdistError(f"specify with --positive which of {status.classes} is the event")
    return status


def _parse_ordinal_labels(table: Table, cells: Cells, options: PackOptions) -> Labels:
    """Parse each cell into the index of its grade, and report cells that are not a grade.

    The grades are those of --grades, or else all integers from the lowest cell to the highest.
    """
    grades = list(map(_normalize_class_cell, options.grades.split(","))) if options.grades else []
    if options.target and not grades:
        grades = options.target.classes

    def parse_grade(text: str) -> str:
        """Read `CODE: text` as its code, unless --grades lists it in another form."""
        normalized_text = normalize_cell(text)
        forms = [normalized_text, *(parse_coded_value(normalized_text) or ())]
        listed_forms = (form for form in map(normalize_class_name, forms) if form in grades)
        return next(listed_forms, _normalize_class_cell(extract_code(text)))

    non_blank_names = map_unique_values(cells[cells != ""], parse_grade)
    names = non_blank_names.reindex(cells.index)
    observed_grades = sorted(set(non_blank_names), key=get_class_sort_key)
    if not grades:
        if not observed_grades or not all(map(is_integer_text, observed_grades)):
            raise TrajdistError(
                f"give the order of the grades {observed_grades} with --grades LOW,...,HIGH"
            )
        # Every integer in the range is a grade, even if no row has it.
        grade_range = range(int(observed_grades[0]), int(observed_grades[-1]) + 1)
        grade_names = map(str, grade_range[: MAX_CLASS_COUNT + 1])
        grades = sorted(validate_and_sort_classes(grade_names), key=int)
    if not 1 < len(grades) == len(set(grades)):
        raise TrajdistError(f"an ordinal task needs two or more different grades, not {grades}")
    grade_indices = names.map({grade: index for index, grade in enumerate(grades)}).astype(float)
    is_unlisted = names.notna() & grade_indices.isna()
    table.reject_rows(cells[is_unlisted], f"this is not one of the grades {grades}")
    return Labels("ordinal", grades, grade_indices.to_frame())


def _normalize_class_cell(text: str) -> str:
    return normalize_class_name(normalize_cell(text))
