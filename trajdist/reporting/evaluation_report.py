"""The HTML pages of an evaluation: a shareable report, and a private page of images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from trajdist.cohort.reader import Cohort
from trajdist.metrics.populations import Population
from trajdist.metrics.predictions import EvaluationOutput
from trajdist.metrics.summary import format_title
from trajdist.objectives.base import AnyObjective
from trajdist.reporting.figures import plot_embeddings
from trajdist.reporting.html import ReportSection, write_page
from trajdist.reporting.patient_examples import (
    build_attention_section,
    build_heat_map_section,
    build_timeline_section,
)
from trajdist.reporting.performance_figures import plot_participant_flow
from trajdist.reporting.performance_sections import PerformanceData, build_performance_sections
from trajdist.tasks.disclosure import MIN_PATIENTS_PER_VALUE

AUTHOR_ITEMS = (
    "TRIPOD+AI and CLAIM also ask for what the software cannot know: the clinical context, the "
    "sources, dates and eligibility criteria of the data, the acquisition protocol, "
    "de-identification, how the labels were obtained, the rationale of the sample size, any tuning "
    "outside this run, ethical approval, registration, funding, and the availability of data and "
    "code. Pretrained weights may have been trained on the scored patients if those are public."
)


def write_report(
    path: Path,
    data: PerformanceData,
    embedding_table: pd.DataFrame | None,
    intro_paragraphs: list[str],
    methods: list[str],
) -> None:
    """Write report.html and its attachments, which have no identifiers or images and can be shared.

    Args:
        path: The output file.
        data: The results, and the predictions to plot.
        embedding_table: The result of `build_embedding_table`.
        intro_paragraphs: What was predicted and for whom, and the caveats.
        methods: The paragraphs that describe the model, its training and the statistics.
    """
    sections = [*_build_cohort_sections(data.results), *build_performance_sections(data)]
    if embedding_table is not None:
        text = (
            f"A sample of the embeddings of single {data.sample_name} and of histories, by label. "
            "Alignment reduces the distance between their distributions."
        )
        sections.append(ReportSection("Embeddings", text, plot_embeddings(embedding_table)))
    sections.append(ReportSection("Methods", "\n\n".join(methods)))
    sections.append(ReportSection("Left to the authors", AUTHOR_ITEMS))
    write_page(path, format_title(data.results), intro_paragraphs, sections, has_attachments=True)


def write_image_page(
    path: Path,
    objective: AnyObjective,
    cohort: Cohort,
    evaluation_output: EvaluationOutput,
    populations: dict[str, Population],
    results: dict[str, Any],
) -> bool:
    """Write images.html, with attention, timelines and heat maps, readable only by its owner.

    Returns:
        Whether the page was written. It is not if the model provides no such figure.
    """
    population = populations[results["population"]]
    sections = [
        *build_attention_section(cohort, objective.task, evaluation_output, population),
        *build_timeline_section(cohort, objective.task, evaluation_output, populations),
        *build_heat_map_section(cohort, objective, population),
    ]
    if sections:
        introduction = (
            f"This page contains patients' images. They were scored with {results['weights']} "
            f"from step {results['step']}."
        )
        title = f"Images from the cohort {results['cohort_name']}, split {results['split']}"
        write_page(path, title, [introduction], sections, is_private=True)
    return bool(sections)


def _build_cohort_sections(results: dict[str, Any]) -> Iterator[ReportSection]:
    """Yield the participant flow, and the table of characteristics."""
    stages = results["flow"]
    rows = [
        row
        for stage in stages
        for row in (
            *({"step": reason, "change": change} for reason, change in stage["changes"].items()),
            {"step": stage["name"], "count": stage["count"], "patients": stage.get("patients")},
        )
    ]
    flow_table = pd.DataFrame(rows, columns=["step", "change", "count", "patients"], dtype=object)
    text = "From the source of the scored cohort to the samples that the metrics use."
    if "patients" in stages[0]:
        text += " The cohort does not record the rows of its manifest. Pack it again to add them."
    figure = plot_participant_flow(stages)
    yield ReportSection("Participant flow", text, figure, figure_data=flow_table.set_index("step"))
    text = (
        "Counts, with percentages. Columns from pack --keep describe each patient's first row. A "
        f"mean of fewer than {MIN_PATIENTS_PER_VALUE} patients is withheld, and so is the exact "
        "count of a category that small. To prevent finding it by subtraction, one other category "
        "of that column is shown as a range of possible counts, or withheld."
    )
    if len(results["members"]) > 1:
        text += " The training and validation splits are those of the first member."
    table = pd.DataFrame(
        list(results["characteristics"].values()), list(results["characteristics"])
    )
    yield ReportSection("Characteristics", text, table=table.fillna("not kept"))
