"""Starting a project outside a checkout: `init`, and example data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from trajdist.api.arguments import Bounds, ImageSize, PathArgument, to_path, validate_api_call
from trajdist.errors import TrajdistError
from trajdist.utils.files import write_atomically

# In a checkout, its entries are symbolic links to configs/ and slurm/ at the repository root.
TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "templates"
TEMPLATE_SUBDIRECTORIES = ("configs", "slurm")


@dataclass(frozen=True)
class InitResult:
    """The files that `init` considered.

    Attributes:
        written: The files that were created.
        identical: The files that already had the template's contents.
        modified: The files that differ from the template, and were left as they are.
    """

    written: list[Path]
    identical: list[Path]
    modified: list[Path]


@validate_api_call
def init(directory: PathArgument = ".") -> InitResult:
    """Write the example configs and Slurm files to `configs/` and `slurm/` in `directory`.

    An existing file is never overwritten.

    Raises:
        TrajdistError: If a file cannot be written.
    """
    result = InitResult(written=[], identical=[], modified=[])
    for template_path in _list_templates():
        path = to_path(directory) / template_path.relative_to(TEMPLATE_DIRECTORY)
        contents = template_path.read_bytes()
        if not path.exists(follow_symlinks=False):
            _write_template(path, contents)
            result.written.append(path)
        elif path.is_file() and path.read_bytes() == contents:
            result.identical.append(path)
        else:
            result.modified.append(path)
    return result


@validate_api_call
def generate_synthetic_data(
    directory: PathArgument,
    *,
    patient_count: Annotated[int, Bounds(1, 1_000_000)] = 200,
    size: ImageSize = 64,
    seed: Annotated[int, Bounds(0, 2**32 - 1)] = 0,
) -> Path:
    """Write generated chest-like images and their manifest, as example input for `pack`.

    Each patient has the label 1 with probability 0.5, and then an opacity that grows over time.

    Args:
        directory: The directory to create.
        patient_count: The number of patients. Visit counts are geometric, with a mean of 2.9.
        size: The side of each image, in pixels.
        seed: The random seed.

    Returns:
        The path of the manifest.

    Raises:
        TrajdistError: If `directory` exists and is not empty.
    """
    from trajdist.synthetic.progression import sample_visit_counts, write_synthetic_cohort

    output_directory = to_path(directory)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise TrajdistError(f"{output_directory} is not empty. Choose a new directory.")
    visit_counts = sample_visit_counts(patient_count, seed)
    return write_synthetic_cohort(output_directory, visit_counts, size, seed)


def _list_templates() -> list[Path]:
    return sorted(
        path
        for name in TEMPLATE_SUBDIRECTORIES
        for path in (TEMPLATE_DIRECTORY / name).rglob("*")
        if path.is_file()
    )


def _write_template(path: Path, contents: bytes) -> None:
    """Write a file, and make it executable if it is a script. Installers may drop file modes."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(contents)
        if contents.startswith(b"#!"):
            mode = temporary_path.stat().st_mode
            temporary_path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may execute it
