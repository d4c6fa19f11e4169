"""How to read a manifest: the options of `trajdist pack`, which docs/cohorts.md explains."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from trajdist.cohort.format import LabelScope
from trajdist.cohort.target import TargetSpec, TaskName
from trajdist.errors import raise_if_errors
from trajdist.imaging.depth import DEFAULT_DEPTH_MAPPING, DepthMapping
from trajdist.imaging.preprocessing import NO_PREPROCESSING, Preprocessing
from trajdist.ingest.tables import rules
from trajdist.ingest.tables.text import normalize_column_name

DEFAULT_HOLDOUT_FRACTION = 0.15
NO_COLUMN = "none"
PATH_COLUMN = "path"  # of a directory that is read as a table
READING_OPTION_NAMES = (
    "patient",
    "series",
    "time",
    "time_backwards",
    "image",
    "horizon",
    "measure",
    "static",
    "missing",
    "decimal",
    "date_order",
)
VISIT_OPTION_NAMES = ("patient", "series", "time", "time_of_day")
MODEL_INPUT_OPTIONS = {
    "--patient",
    "--series",
    "--time",
    "--image",
    "--measure",
    "--static",
    "--box",
    "--mask",
    "--side",
}
TableSource = Path | pd.DataFrame
DateOrder = Literal["dmy", "mdy", "ymd"]


class EventColumn(NamedTuple):
    """A column that contains the time of an event."""

    column: str
    is_offset: bool  # relative to each row's time, instead of on the scale of --time


@dataclass(frozen=True)
class PackOptions:
    """The options of `trajdist pack`. Each field is named after its command-line option.

    Attributes:
        time_of_day: The second --time column.
        preprocessing: The options that crop and convert the images.
        target: The task and classes of the --like model.
        recorded_arguments: The arguments of `pack` that are stored with the cohort.
    """

    patient: str = "patient"
    series: str | None = None
    time: str = "time"
    time_of_day: str | None = None
    image: str = "image"
    no_image: Sequence[str] = ()
    images: Path | None = None
    masks: Path | None = None
    keep: Sequence[str] = ()
    depth_mapping: DepthMapping = DEFAULT_DEPTH_MAPPING
    preprocessing: Preprocessing = NO_PREPROCESSING
    patient_namespace: str | None = None
    detect_copies: bool = True

    sheet: str | None = None
    encoding: str | None = None
    date_order: DateOrder | None = None
    decimal: Literal[".", ","] | None = None
    time_backwards: bool = False
    missing: Sequence[str] = ()
    where: Sequence[str] = ()
    skip_bad: bool = False
    stacked_header: Sequence[str] = ()
    unpivot: Sequence[str] = ()
    extract: Sequence[str] = ()
    map: Sequence[str] = ()
    merge_rows: bool = False

    label: Sequence[str] = ()
    label_name: str | None = None
    label_separator: str | None = None
    finding: str | None = None
    task: TaskName | None = None
    positive: str | None = None
    grades: str | None = None
    label_scope: LabelScope | None = None
    target: TargetSpec | None = None
    event_time: Sequence[str] = ()
    event_offset: Sequence[str] = ()
    follow_up: str | None = None

    horizon: float | None = None
    measure: Sequence[str] = ()
    static: Sequence[str] = ()
    categorical: Sequence[str] | None = None  # the categorical inputs; inferred if None

    labels: TableSource | Sequence[TableSource] = ()
    labels_sheet: str | None = None
    join: Sequence[str] = ()

    split: str | None = None
    test_list: Path | None = None
    val: float | None = None
    test: float | None = None
    folds: int = 5
    seed: int = 0
    recorded_arguments: Mapping[str, Any] | None = None

    @property
    def label_sources(self) -> list[TableSource]:
        """The tables of --labels."""
        return [self.labels] if isinstance(self.labels, TableSource) else list(self.labels)

    @property
    def filter_rules(self) -> list[rules.FilterRule]:
        """The parsed values of --where."""
        return [rules.parse_filter_rule(text) for text in self.where]

    @property
    def extract_rules(self) -> list[rules.ExtractRule]:
        """The parsed values of --extract."""
        return [rules.parse_extract_rule(text) for text in self.extract]

    @property
    def map_rules(self) -> list[rules.MapRule]:
        """The parsed values of --map."""
        return [rules.parse_map_rule(text) for text in self.map]

    @property
    def unpivot_rules(self) -> list[rules.UnpivotRule]:
        """The parsed values of --unpivot."""
        return [rules.parse_unpivot_rule(text) for text in self.unpivot]

    @property
    def events(self) -> list[EventColumn]:
        """The columns of --event-time, followed by those of --event-offset."""
        time_columns = [EventColumn(name, is_offset=False) for name in self.event_time]
        offset_columns = [EventColumn(name, is_offset=True) for name in self.event_offset]
        return time_columns + offset_columns

    @property
    def has_inputs(self) -> bool:
        """Whether --measure or --static names a tabular model input."""
        return bool(self.measure or self.static)

    @property
    def is_all_test(self) -> bool:
        """Whether --test 1 puts every patient in the test split, whatever the table says."""
        return self.test == 1

    def get_split_fractions(self, has_split_column: bool) -> tuple[float, float]:
        """Return the fractions of --val and --test, with their defaults."""
        default = 0 if has_split_column or self.is_all_test else DEFAULT_HOLDOUT_FRACTION
        val_fraction = default if self.val is None else self.val
        return val_fraction, default if self.test is None else self.test

    def find_fraction_errors(self, has_split_column: bool) -> Iterator[str]:
        """Yield a message if --val and --test, with their defaults, leave no training patient."""
        val_fraction, test_fraction = self.get_split_fractions(has_split_column)
        if val_fraction + test_fraction >= 1 and (val_fraction or not self.is_all_test):
            yield (
                f"--val {val_fraction:g} and --test {test_fraction:g} must sum to less than 1. For "
                "a cohort that is all test, give only --test 1."
            )

    def validate_options(self, command_name: str = "pack") -> None:
        """Raise `TrajdistError` for the invalid options that are detectable without any data."""
        _ = self.filter_rules, self.extract_rules, self.map_rules  # parsing checks their syntax
        errors = [*self._find_split_errors(), *self._find_label_errors()]
        if self.time_of_day and NO_COLUMN in (self.time, self.time_of_day):
            errors.append("--time none cannot be combined with another --time")
        if self.masks and not self.preprocessing.mask:
            errors.append("--masks requires --mask")
        if len({rule.key_column for rule in self.unpivot_rules}) > 1:
            errors.append("every --unpivot must have the same placeholder")
        if self.horizon is None:
            if len(self.events) > 1:
                errors.append("more than one --event-time or --event-offset requires --horizon")
            if self.has_inputs:
                errors.append("--measure and --static require --horizon")
        else:
            if not 0 < self.horizon < math.inf:
                errors.append(f"--horizon must be finite and above 0, but is {self.horizon}")
            if self.time == NO_COLUMN:
                errors.append("--horizon requires a --time column")
            if not self.events and NO_COLUMN in self.label:
                errors.append("--horizon requires --event-time, --event-offset or --label")
            if self.task or self.label_scope or self.grades:
                errors.append("--horizon cannot be combined with --task, --label-scope or --grades")
        raise_if_errors(f"cannot {command_name}", errors)

    def _find_split_errors(self) -> Iterator[str]:
        # Unless --split is `none`, only the table determines whether the defaults apply.
        yield from self.find_fraction_errors(has_split_column=self.split != NO_COLUMN)
        if self.is_all_test and self.split not in (None, NO_COLUMN):
            yield "--test 1 puts every patient in the test split. Remove it, or remove --split."
        if self.test_list and (self.split or self.test):
            yield "--test-list cannot be combined with --split or --test"
        if self.test_list and not self.test_list.is_file():
            yield f"--test-list {self.test_list} does not exist or is not a file"

    def _find_label_errors(self) -> Iterator[str]:
        if self.label_name is not None and not normalize_column_name(self.label_name):
            yield "--label-name must not be empty"
        if self.horizon is not None:
            return
        if self.grades and self.task not in (None, "ordinal"):
            yield "--grades requires --task ordinal"
        if self.positive and (self.grades or self.task not in (None, "binary", "survival")):
            yield "--positive requires two classes, so it cannot be combined with " + (
                "--grades" if self.grades else f"--task {self.task}"
            )
        if self.follow_up and self.task != "survival":
            yield "--follow-up requires --task survival or --horizon"

    def get_reading_options(self) -> dict[str, Any]:
        """Return the options that a model stores to parse new manifests.

        With `horizon`, these are the `READING_OPTION_NAMES`, and any rules that derive or recode
        the columns that the model reads. Otherwise, they are the `VISIT_OPTION_NAMES` that name a
        column other than their default.
        """
        if not self.horizon:
            return {
                name: column
                for name in VISIT_OPTION_NAMES
                if (column := getattr(self, name)) not in (getattr(PackOptions, name), NO_COLUMN)
            }
        names = {
            normalize_column_name(name)
            for name, option in self.get_required_columns()
            if option in MODEL_INPUT_OPTIONS
        }
        extract_rules: list[str] = []
        for text, rule in reversed(list(zip(self.extract, self.extract_rules, strict=True))):
            if not names.isdisjoint(map(normalize_column_name, rule.pattern.groupindex)):
                extract_rules.insert(0, text)
                names.add(normalize_column_name(rule.column))
        # A rule that recodes these columns contains identifiers, which a model must not store.
        mapped_names = names - set(map(normalize_column_name, [self.patient, self.image]))
        optional_values = {
            "time_of_day": self.time_of_day,
            "no_image": self.no_image,
            "extract": extract_rules,
            "map": [
                text
                for text, map_rule in zip(self.map, self.map_rules, strict=True)
                if normalize_column_name(map_rule.column) in mapped_names
            ],
            "unpivot": [
                text
                for text, unpivot_rule in zip(self.unpivot, self.unpivot_rules, strict=True)
                if normalize_column_name(unpivot_rule.value_column) in names
            ],
        }
        values = {name: getattr(self, name) for name in READING_OPTION_NAMES}
        return values | {name: value for name, value in optional_values.items() if value}

    def get_used_columns(self) -> list[str]:
        """Return the name of each column that an option reads, including the default `label`."""
        return [
            *(name for name, _ in self.get_required_columns()),
            *(rule.column for rule in self.extract_rules),
            *(rule.column for rule in self.map_rules if rule.column),
            *["label"] * (not self.label),
        ]

    def get_required_columns(self) -> list[tuple[str, str]]:
        """Return a `(column name, option)` pair for each column that must exist."""
        columns = [
            (self.patient, "--patient"),
            (self.series, "--series"),
            (self.time, "--time"),
            (self.time_of_day, "--time"),
            (self.image, "--image"),
            *self.preprocessing.get_required_columns(),
            (self.split, "--split"),
            *[(name, "--event-time") for name in self.event_time],
            *[(name, "--event-offset") for name in self.event_offset],
            *[(name, "--measure") for rule in self.measure for name in rule.split("=")],
            *[(name, "--static") for name in self.static],
            (self.follow_up, "--follow-up"),
            *[(name, "--label") for name in self.label],
            *[(name, "--keep") for name in self.keep],
            *[(rule.column, "--where") for rule in self.filter_rules],
        ]
        nullable_options = ["--time", "--label", "--split", *["--image"] * self.has_inputs]
        disabled = {(NO_COLUMN, option) for option in nullable_options}
        return [
            (name, option) for name, option in columns if name and (name, option) not in disabled
        ]
