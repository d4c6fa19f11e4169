"""File permissions for patient data, since a cluster's file systems are shared between users."""

import stat
from pathlib import Path

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700


def remove_world_access(path: Path) -> None:
    """Clear the permission bits of `path` for others, keeping those of its owner and group."""
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~stat.S_IRWXO)
