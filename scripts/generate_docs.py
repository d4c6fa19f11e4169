"""Assemble the manual's sources in build/docs, from which `make docs` builds the site.

To the pages in docs/, it adds the README, the changelog and the references from the source.
"""

import shutil
from pathlib import Path
from typing import Any

import typer

import trajdist
from trajdist.cli import app

REPOSITORY_ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = REPOSITORY_ROOT / "build/docs"


def render_root_page(file_name: str) -> str:
    """Return a Markdown file of the repository's root, with its links made relative to docs/."""
    text = (REPOSITORY_ROOT / file_name).read_text(encoding="utf-8")
    text = text.replace("](docs/", "](").replace('src="docs/', 'src="')
    return text.replace("](CHANGELOG.md", "](changelog.md")


def render_command_reference() -> str:
    """Return a page with the `--help` text of each command."""
    root_command: Any = typer.main.get_command(app)
    root_context = root_command.context_class(root_command, info_name="trajdist")
    sections = ["# Command reference\n\nEach section is the output of `trajdist COMMAND --help`.\n"]
    for name, command in root_command.commands.items():
        context = command.context_class(command, root_context, info_name=name, terminal_width=80)
        sections.append(f"\n## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "".join(sections)


def render_api_reference() -> str:
    """Return a page with a mkdocstrings directive for each public function and class."""
    names = [name for name in trajdist.__all__ if not name.startswith("_")]
    functions = "".join(f"::: trajdist.{name}\n\n" for name in names if name.islower())
    classes = "".join(f"::: trajdist.{name}\n\n" for name in names if not name.islower())
    return (
        "# Python reference\n\n[Python API](../python-api.md) introduces these with examples.\n\n"
        f"## Functions\n\n{functions}## Classes\n\n{classes}"
    )


def write_pages() -> None:
    """Replace the output directory with a copy of docs/ and the generated pages."""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    shutil.copytree(REPOSITORY_ROOT / "docs", OUTPUT_DIRECTORY)
    pages = {
        "index.md": render_root_page("README.md"),
        "changelog.md": render_root_page("CHANGELOG.md"),
        "reference/cli.md": render_command_reference(),
        "reference/api.md": render_api_reference(),
    }
    for page_name, text in pages.items():
        (OUTPUT_DIRECTORY / page_name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_pages()
