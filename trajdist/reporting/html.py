"""Self-contained HTML pages, with embedded figures and escaped text."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from trajdist.metrics.summary import EstimateCell
from trajdist.reporting.attachments import AttachmentDirectory
from trajdist.reporting.figures import use_plot_style
from trajdist.utils.files import escape_formulas, write_text

DOTS_PER_INCH = 160
MAX_FILE_STEM_LENGTH = 60
MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}


class ReportSection(NamedTuple):
    """A heading and text, optionally followed by a figure and a table.

    Attributes:
        title: The heading, which also names the section's files.
        text: Paragraphs, separated by blank lines.
        figure: The figure.
        table: The table. Its index has the row headings.
        figure_data: The plotted values, which are saved and not displayed.
    """

    title: str
    text: str
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    figure_data: pd.DataFrame | None = None


def write_page(
    path: Path,
    title: str,
    intro_paragraphs: Sequence[str],
    sections: Sequence[ReportSection],
    is_private: bool = False,
    has_attachments: bool = False,
) -> None:
    """Render page.html and write it atomically.

    Args:
        path: The output file.
        title: The page's title and first heading.
        intro_paragraphs: The paragraphs before the first section.
        sections: The sections, in order.
        is_private: Whether only the file's owner may read it.
        has_attachments: Whether to save each figure as SVG and each table as CSV too, in the page's
            `AttachmentDirectory`. Otherwise, figures are PNG images.
    """
    image_format = "svg" if has_attachments else "png"
    images = [
        _render_figure(section.figure, image_format) if section.figure else None
        for section in sections
    ]
    if has_attachments:
        AttachmentDirectory(path).write_files(dict(_render_attachments(sections, images)))
    image_urls = [
        image and f"data:{MEDIA_TYPES[image_format]};base64,{base64.b64encode(image).decode()}"
        for image in images
    ]
    environment = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("page.html").render(
        title=title,
        intro_paragraphs=filter(None, intro_paragraphs),
        sections=zip(sections, image_urls, strict=True),
    )
    write_text(path, page, is_private)


@use_plot_style()
def _render_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    metadata = {"Software": None} if image_format == "png" else {"Creator": None, "Date": None}
    with warnings.catch_warnings():
        # The font may lack glyphs of a label, which the page's tables still show as text.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(buffer, format=image_format, dpi=DOTS_PER_INCH, metadata=metadata)
    return buffer.getvalue()


def _render_attachments(
    sections: Sequence[ReportSection], images: Sequence[bytes | None]
) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each section's files."""
    stems: list[str] = []
    for section, image in zip(sections, images, strict=True):
        stem = "-".join(re.findall(r"\w+", section.title.lower()))[:MAX_FILE_STEM_LENGTH]
        stem += f"-{len(stems)}" * (stem in stems)  # titles can differ only in punctuation
        stems.append(stem)
        if image:
            yield f"{stem}.svg", image.decode()
        for suffix, table in {"": section.table, "-data": section.figure_data}.items():
            if table is not None:
                yield f"{stem}{suffix}.csv", _render_csv(table)


def _render_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, in which a column of estimates becomes three columns of numbers."""
    columns: list[pd.Series[Any]] = [pd.Series(table.index, name=table.index.name or "")]
    for name, cells in table.reset_index(drop=True).items():
        if not any(isinstance(cell, EstimateCell) for cell in cells):
            columns.append(cells)
            continue
        rows = [
            cell.get_numbers() if isinstance(cell, EstimateCell) else [cell, None, None]
            for cell in cells
        ]
        numbers = pd.DataFrame(rows, dtype=object)
        titles = [str(name), f"{name}, lower 95% limit", f"{name}, upper 95% limit"]
        columns += [numbers[index].rename(title) for index, title in enumerate(titles)]
    return escape_formulas(pd.concat(columns, axis=1)).to_csv(index=False)
