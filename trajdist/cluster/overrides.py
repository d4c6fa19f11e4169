"""Validation of a profile's `sbatch` mapping, so that each option takes effect or is rejected."""

from trajdist.cluster.gpu_request import GPU_OPTIONS, SbatchOptions, split_gpu_request

UNSUPPORTED_OPTIONS = {
    "array": "only a study or a sweep is an array, and study.workers sets its size",
    "chdir": "the job runs in the directory that it is submitted from",
    "cpus-per-gpu": "there is one task per GPU, so set cpus_per_task",
    "error": "each task writes its own log, so set logs to a directory",
    "output": "each task writes its own log, so set logs to a directory",
    "gpus-per-socket": "the number of tasks follows gpus_per_node, so set that",
    "ntasks": "set nodes, and either gpus_per_node or tasks_per_node",
    "ntasks-per-gpu": "there is always one task per GPU",
}
REQUIRED_OPTIONS = ("nodes", "ntasks-per-node", "open-mode", "signal")
COUNT_OPTIONS = ("cpus-per-task", "ntasks-per-node")
# An abbreviation of one of these would be emitted beside the full name, and sbatch keeps the last.
MANAGED_OPTIONS = (
    *("account", "constraint", "cpus-per-task", "job-name", "partition", "qos", "time"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "no-requeue", "requeue"),
    *GPU_OPTIONS,
    *REQUIRED_OPTIONS,
    *UNSUPPORTED_OPTIONS,
)


def normalize_overrides(overrides: SbatchOptions) -> SbatchOptions:
    """Return `overrides` with hyphenated names, and with `no-requeue` expressed as `requeue`.

    Raises:
        ValueError: An option is repeated, abbreviated, malformed or cannot take effect.
    """
    normalized: SbatchOptions = {}
    for key, value in overrides.items():
        name = key.replace("_", "-").lstrip("-")
        _check_override(name, value)
        if name == "no-requeue":
            name, value = "requeue", not value
        if name in normalized:
            raise ValueError(f"{name} is set twice, the second time as {key}")
        normalized[name] = value
    split_gpu_request(normalized)
    return normalized


def _check_override(name: str, value: bool | str) -> None:
    """Raise `ValueError` unless the sbatch option `name` can take effect with `value`."""
    if name in UNSUPPORTED_OPTIONS:
        raise ValueError(f"{name} is not supported: {UNSUPPORTED_OPTIONS[name]}")
    if name not in MANAGED_OPTIONS:
        if full_names := [option for option in MANAGED_OPTIONS if option.startswith(name)]:
            raise ValueError(f"{name} abbreviates {' or '.join(full_names)}. Write the full name")
    elif name in ("requeue", "no-requeue"):
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, but got {value!r}")
    elif value is True or value == "":
        raise ValueError(f"{name} needs a value, but got {value!r}")
    elif value is False and name in REQUIRED_OPTIONS:
        raise ValueError(f"{name} can be changed, but not removed")
    elif value and name in COUNT_OPTIONS and not (value.isdecimal() and int(value) > 0):
        raise ValueError(f"{name} must be a positive integer, but got {value!r}")
