"""Finding columns that would match two tables' rows more precisely than the inferred join keys."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from copy import copy
from itertools import product
from pathlib import PureWindowsPath

import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.ingest.image_paths import strip_image_suffix
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import MISSING_VALUE_MARKERS, Table, TableJoin
from trajdist.ingest.tables.text import (
    Cells,
    map_unique_values,
    normalize_column_name,
    normalize_identifier,
)

KEY_SUFFIX_PATTERN = re.compile(
    r"(?<=\w{3})[-.]?(instanceuid|uid|id|key|number|num|no|nr|index|idx|#)\Z"
)
SMALL_INTEGER_PATTERN = r"[-+]?\d{1,4}"
FRACTION_PATTERN = r"[-+]?\d*[.,]\d+"
ISO_OR_DICOM_DATE_PATTERN = re.compile(
    r"((?:19|20)\d\d)-?(0\d|1[0-2])-?([0-3]\d)([T ].*|\d{6}\b.*)?"
)
MAX_SAMPLED_KEYS = 1000
MIN_MATCHED_FRACTION = 0.5
MIN_UNIQUE_FRACTION = 0.95
MAX_CHANCE_MATCH_RATE = 0.1
MIN_KEYS_FOR_SMALL_INTEGERS = 5


def check_keys_unambiguous(
    table: Table, table_join: TableJoin, key_names: list[str], options: PackOptions
) -> None:
    """Raise if another pair of columns would match the rows differently from `key_names`."""
    if normalize_column_name(options.image) in map(normalize_column_name, key_names):
        return
    if candidate := next(_find_candidates(table, table_join, key_names, options), None):
        left_name, right_name = candidate
        is_same_name = normalize_column_name(left_name) == normalize_column_name(right_name)
        rule = left_name if is_same_name else f"{left_name}={right_name}"
        join_options = " ".join(f"--join {shlex.quote(name)}" for name in key_names)
        raise TrajdistError(
            f"the keys for joining {table_join.table.raw_table.name} are ambiguous: its column "
            f"{right_name!r} matches {left_name!r}, which differs between rows with the same "
            f"{key_names}. To match by it too, give {join_options} --join {shlex.quote(rule)}. "
            f"Otherwise give {join_options}."
        )


def _find_candidates(
    table: Table, table_join: TableJoin, key_names: list[str], options: PackOptions
) -> Iterator[tuple[str, str]]:
    """Yield `(column of table, column of the joined table)` pairs that could be further keys.

    Pairs with matching names, such as `visit` and `visit_id`, and a common value come first. Pairs
    that pass `_can_identify_rows` follow. One column of each pair varies within a key.
    """
    # Columns that supply values are compared once the tables are joined.
    value_names = [
        name
        for name, option in options.get_required_columns()
        if option not in ("--keep", "--where", "--series", "--time", "--image")
    ]
    excluded = set(map(normalize_column_name, [*key_names, *value_names, "label", "split", ""]))
    sampled_keys = _sample_keys(table_join)
    left_columns = _read_key_value_pairs(table, table_join.left_keys, sampled_keys, excluded)
    right_columns = _read_key_value_pairs(
        table_join.table, table_join.right_keys, sampled_keys, excluded
    )
    varying_names = [
        name for name, values in left_columns.items() if _has_multiple_values_per_key(values)
    ]
    for left_name, right_name in product(left_columns, right_columns):
        if _remove_key_suffix(left_name) == _remove_key_suffix(right_name):
            is_varying = left_name in varying_names or _has_multiple_values_per_key(
                right_columns[right_name]
            )
            if is_varying and len(left_columns[left_name].merge(right_columns[right_name])):
                yield left_name, right_name
    describes_series = options.label_scope == "outcome" or bool(options.events)
    for left_name in varying_names:
        is_series = normalize_column_name(left_name) == normalize_column_name(options.series or "")
        if is_series or not describes_series:
            for right_name, values in right_columns.items():
                if _can_identify_rows(left_columns[left_name], values, is_series):
                    yield left_name, right_name


def _sample_keys(table_join: TableJoin) -> "pd.Index[str]":
    """Return up to `MAX_SAMPLED_KEYS` keys that both tables have, those with several rows first."""
    row_counts = table_join.left_keys.value_counts() + table_join.right_keys.value_counts()
    is_repeated = row_counts.dropna() > 2
    return is_repeated.sort_values(ascending=False, kind="stable").index[:MAX_SAMPLED_KEYS]


def _read_key_value_pairs(
    table: Table, keys: Cells, sampled_keys: "pd.Index[str]", excluded_columns: set[str]
) -> dict[str, pd.DataFrame]:
    """Return, by column name, the distinct pairs of `key` and normalized non-blank `value`.

    Only rows whose `keys` are in `sampled_keys` are read. Columns whose normalized name is repeated
    or in `excluded_columns` are omitted.
    """
    sampled_table, keys = copy(table), keys[keys.isin(sampled_keys)]
    sampled_table.row_indices = keys.index
    name_counts = Counter(map(normalize_column_name, table.raw_table.header))
    columns = {}
    for name in table.raw_table.header:
        normalized_name = normalize_column_name(name)
        if normalized_name not in excluded_columns and name_counts[normalized_name] == 1:
            values = map_unique_values(sampled_table.read_column(name), _normalize_value)
            pairs = pd.DataFrame({"key": keys, "value": values}, dtype=object)
            columns[name] = pairs[~values.isin({"", *MISSING_VALUE_MARKERS})].drop_duplicates()
    return columns


def _normalize_value(text: str) -> str:
    """Normalize an identifier, reduce a timestamp to its date, and an image's path to its stem."""
    if date := ISO_OR_DICOM_DATE_PATTERN.fullmatch(text):
        return "".join(date.groups()[:3])
    stem = strip_image_suffix(text)
    return normalize_identifier(text if stem == text else PureWindowsPath(stem).name)


def _remove_key_suffix(column_name: str) -> str:
    """Normalize `column_name` and remove a suffix such as `id`, `uid` or `number`."""
    return KEY_SUFFIX_PATTERN.sub("", normalize_column_name(column_name))


def _has_multiple_values_per_key(key_value_pairs: pd.DataFrame) -> bool:
    return bool(key_value_pairs["key"].duplicated().any())


def _can_identify_rows(
    left_pairs: pd.DataFrame, right_pairs: pd.DataFrame, is_series: bool
) -> bool:
    """Return whether the values of `right_pairs` select rows of `left_pairs`, beyond chance.

    Measurements also match, such as an age and the age at baseline. So fractions never count, and
    small integers count only if, like identifiers, they are not shared between keys.

    Both frames come from `_read_key_value_pairs`. `is_series` means that `left_pairs` is the
    --series column, for which a match of text values need not exceed chance.
    """
    matches = left_pairs.merge(right_pairs)
    matched_key_count = matches["key"].nunique()
    if matched_key_count < max(MIN_MATCHED_FRACTION * right_pairs["key"].nunique(), 1):
        return False
    matched_values = matches["value"]
    if left_pairs["value"].str.fullmatch(FRACTION_PATTERN).any():
        return False
    if matched_values.str.fullmatch(ISO_OR_DICOM_DATE_PATTERN).all():
        return True
    is_unique = (~left_pairs["value"].duplicated(keep=False)).mean() >= MIN_UNIQUE_FRACTION
    # A majority is sufficient, because a measurement column can also contain bounds such as `<1`.
    if matched_values.str.fullmatch(SMALL_INTEGER_PATTERN).mean() > 0.5:
        return bool(is_unique and matched_key_count >= MIN_KEYS_FOR_SMALL_INTEGERS)
    key_fractions = left_pairs["value"].value_counts() / left_pairs["key"].nunique()
    chance_match_rate = matched_values.map(key_fractions).mean()
    return bool(is_series or is_unique or chance_match_rate <= MAX_CHANCE_MATCH_RATE)
