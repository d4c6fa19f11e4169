"""Preservation of a user's notes when a model card is regenerated.

A card ends in a comment with a checksum of each generated line. Every other line is a note.
"""

import re
import zlib
from collections import defaultdict
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import Path

CHECKSUM_COMMENT_PATTERN = re.compile(r"<!-- trajdist generated lines:([0-9a-f\s]*)-->")
SUMMARY_PATTERN = r"A .+ that predicts from one image\. trajdist trained it for \d+ steps"
# Any text within one sentence, so that a note appended to a generated line prevents a match.
_FRAGMENT = r"(?:(?!\. ).)+"
# The generated lines of cards from version 0.3.0, which have no checksums.
LEGACY_GENERATED_LINE_PATTERN = re.compile(
    "|".join(
        [
            r"# .+\.(?i:onnx)|## (Intended use|Input and output|Data|Metrics)",
            rf"{SUMMARY_PATTERN}, beside a model of whole histories\. "
            rf"Its task is {_FRAGMENT}\.",
            rf"For research only\.( {_FRAGMENT}\.){{2}}(?<=on your own data first\.)",
            rf"`images` is uint8{_FRAGMENT}\.( {_FRAGMENT}\.){{2}} Normalisation is inside\.",
            rf"`outputs` is float32{_FRAGMENT}\. (They are not calibrated|"
            rf"Validation set {_FRAGMENT}\. It chose the thresholds too)\. "
            r"On test patterns, onnxruntime and PyTorch differed by \S+\.",
            r"The model does not record how many patients it was trained on\.",
            r"These weights have not been evaluated\.",
            r"In eval/.+ with 95% intervals\. They show \w+\."
            r"( The model has seen this split, so they flatter it\.)?",
            rf"At the threshold for {_FRAGMENT}: sensitivity {_FRAGMENT}, "
            rf"specificity {_FRAGMENT}\.",
        ]
    )
)


def read_model_card(path: Path) -> str | None:
    """Return the text of the exported card at `path`, or None if there is no such card."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, UnicodeDecodeError):
        return None
    is_model_card = CHECKSUM_COMMENT_PATTERN.search(text) or re.search(SUMMARY_PATTERN, text)
    return text if is_model_card else None


def merge_notes(generated_card: str, previous_card: str) -> str:
    """Return `generated_card` with each note of `previous_card` at the end of its section.

    A note whose section no longer exists goes after the last section. The result ends in a comment
    with the checksum of each generated line.
    """
    notes = _extract_notes(previous_card)
    sections = re.split(r"\n+(?=## )", generated_card.strip())
    blocks = []
    for section in sections:
        heading = section.partition("\n")[0]
        blocks += [section, *notes.pop(heading if heading.startswith("## ") else "", [])]
    blocks += [note for section_notes in notes.values() for note in section_notes]
    checksums = " ".join(_compute_checksum(line) for line in generated_card.split("\n") if line)
    return "\n\n".join([*blocks, f"<!-- trajdist generated lines: {checksums} -->"]) + "\n"


def _extract_notes(card: str) -> dict[str, list[str]]:
    """Return the blocks of user-written lines, keyed by the generated heading above each."""
    lines = CHECKSUM_COMMENT_PATTERN.sub("", card).split("\n")
    if comment := CHECKSUM_COMMENT_PATTERN.search(card):
        checksums = list(map(_compute_checksum, lines))
        matcher = SequenceMatcher(None, checksums, comment[1].split(), autojunk=False)
        generated_indices = {
            index
            for start, _, size in matcher.get_matching_blocks()
            for index in range(start, start + size)
        }
    else:
        generated_indices = _find_generated_lines_by_pattern(lines)
    notes, heading = defaultdict(list), ""
    for is_generated, indices in groupby(range(len(lines)), generated_indices.__contains__):
        block = [lines[index] for index in indices]
        if is_generated:
            heading = next((line.rstrip() for line in block[::-1] if line[:3] == "## "), heading)
        elif note := "\n".join(block).strip("\n").rstrip():
            notes[heading].append(note)
    return notes


def _find_generated_lines_by_pattern(lines: list[str]) -> set[int]:
    """Return the indices of the generated lines in a card that has no checksums."""
    generated_indices, is_in_table = set(), False
    for index, line in enumerate(lines):
        is_table_header = re.match(r"\|  \| (name|patients|all images) \|", line) is not None
        is_in_table = is_table_header or (is_in_table and line.startswith("|"))
        if is_in_table or LEGACY_GENERATED_LINE_PATTERN.fullmatch(line):
            generated_indices.add(index)
    return generated_indices


def _compute_checksum(line: str) -> str:
    return f"{zlib.crc32(line.rstrip().encode()):08x}"
