"""A job's request for GPUs, in each of the forms that sbatch accepts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

type SbatchOptions = dict[str, bool | str]  # by long name, without the leading hyphens

GPU_OPTIONS = ("gpus-per-node", "gpus", "gpus-per-task", "gres")
MAX_GPUS_PER_NODE = 128


@dataclass(frozen=True)
class GpuRequest:
    """A number of GPUs, and the sbatch option that requests them.

    Attributes:
        option: One of `GPU_OPTIONS`.
        gpu_type: The cluster's name for the GPU model, such as "a100", or None for any model.
        count: The number of GPUs per node, job or task, depending on `option`.
    """

    option: str
    gpu_type: str | None
    count: int

    def __str__(self) -> str:
        """Return the option's value, such as `a100:4`, or `gpu:a100:4` for `gres`."""
        parts = ["gpu" if self.option == "gres" else None, self.gpu_type, str(self.count)]
        return ":".join(filter(None, parts))


def parse_gpu_request(option: str, value: str) -> GpuRequest:
    """Parse `[TYPE:]COUNT`, or `gpu[:TYPE][:COUNT]` if `option` is `gres`.

    Raises:
        ValueError: `value` has another form, or a count above `MAX_GPUS_PER_NODE`.
    """
    if option == "gres":
        syntax = "gpu[:TYPE][:COUNT], such as gpu:a100:4"
        match = re.fullmatch(r"gpu(?::(?!\d+$)([\w.+-]+))?(?::(\d+))?", value)
    else:
        syntax = "COUNT or TYPE:COUNT, such as 4 or a100:4"
        match = re.fullmatch(r"(?:([\w.+-]+):)?(\d+)", value)
    if not match:
        raise ValueError(f"expected {syntax}, but got {value!r}")
    count = int(match[2] or 1)
    if count > MAX_GPUS_PER_NODE:
        raise ValueError(
            f"expected at most {MAX_GPUS_PER_NODE} GPUs, but got {count}. Quote a numeric type, as "
            "in '3090:4', which YAML would otherwise read as a base-60 integer"
        )
    return GpuRequest(option, match[1], count)


def split_gpu_request(options: Mapping[str, bool | str]) -> tuple[GpuRequest | None, SbatchOptions]:
    """Return the GPU request in `options`, if any, and `options` without it.

    Generic resources other than GPUs stay in `gres`.

    Raises:
        ValueError: `options` has a malformed request, or more than one.
    """
    remaining, requests = dict(options), []
    for option in GPU_OPTIONS:
        if options.get(option, False) is False:
            continue
        values = str(remaining.pop(option)).split(",")
        if option == "gres":
            other_resources = [value for value in values if value.partition(":")[0] != "gpu"]
            values = [value for value in values if value not in other_resources]
            if other_resources:
                remaining["gres"] = ",".join(other_resources)
        requests += [parse_gpu_request(option, value) for value in values]
    if len(requests) > 1:
        description = " and ".join(f"{request.option}={request}" for request in requests)
        raise ValueError(f"GPUs are requested more than once, as {description}. Keep one request")
    return (requests[0] if requests else None), remaining


def add_gpu_request(options: SbatchOptions, request: GpuRequest) -> SbatchOptions:
    """Return `options` with `request`, which is omitted if its count is 0."""
    if not request.count:
        return options
    other_resources = options.get("gres") if request.option == "gres" else None
    value = f"{request},{other_resources}" if other_resources else str(request)
    return options | {request.option: value}
