"""The cluster profile, and its translation to sbatch options."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    field_validator,
    model_validator,
)

from trajdist.cluster.gpu_request import (
    GpuRequest,
    SbatchOptions,
    add_gpu_request,
    parse_gpu_request,
    split_gpu_request,
)
from trajdist.cluster.overrides import normalize_overrides
from trajdist.config.fields import BaseConfig, ResolvedPath
from trajdist.config.reader import ConfigReader

# A line break would end an #SBATCH line, and turn the rest into a command.
SingleLineString = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$", coerce_numbers_to_str=True)]
OptionName = Annotated[str, Field(pattern=r"^[\w-]+$")]
# A lax bool would turn the values 0 and 1 into flags.
SbatchOverrides = Annotated[
    dict[OptionName, StrictBool | SingleLineString], AfterValidator(normalize_overrides)
]


class SlurmProfile(BaseConfig):
    """The resources that a job requests. docs/slurm.md describes each key."""

    name: SingleLineString = "trajdist"
    partition: SingleLineString | None = None
    account: SingleLineString | None = None
    qos: SingleLineString | None = None
    constraint: SingleLineString | None = None
    nodes: PositiveInt = 1
    gpus_per_node: SingleLineString = "1"  # COUNT or TYPE:COUNT
    tasks_per_node: PositiveInt | None = None
    cpus_per_task: PositiveInt = 4
    memory_gb: PositiveInt | None = None
    time_minutes: PositiveInt = 240
    notice_seconds: PositiveInt = 120
    max_requeues: NonNegativeInt = 20
    setup: list[str] = []
    stage: str | None = None
    logs: ResolvedPath | None = None
    sbatch: SbatchOverrides = {}

    @field_validator("gpus_per_node")
    @classmethod
    def _check_gpus_per_node(cls, value: str) -> str:
        parse_gpu_request("gpus-per-node", value)
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Require one task per GPU, equal GPUs per node, and a notice within the time limit."""
        request, task_count = self.gpu_request, self.task_count_per_node
        if request.option == "gpus" and str(self.sbatch.get("nodes", self.nodes)) != "1":
            raise ValueError(
                "sbatch's gpus can give the nodes unequal numbers of GPUs. With several nodes, "
                "set gpus_per_node"
            )
        if request.option == "gpus-per-task" and (request.count, task_count) != (1, 1):
            raise ValueError(
                "sbatch's gpus-per-task hides the other tasks' GPUs, and each rank selects one of "
                "the node's GPUs by its local rank. Set gpus_per_node"
            )
        if request.count and task_count != request.count:
            raise ValueError(
                f"there is one task per GPU, but {request.option}={request} comes with "
                f"{task_count} tasks per node: set tasks_per_node only without GPUs"
            )
        if self.notice_seconds >= 60 * self.time_minutes:
            raise ValueError("notice_seconds must be shorter than time_minutes")
        return self

    @property
    def gpu_request(self) -> GpuRequest:
        """The request in `sbatch` if there is one, and otherwise that of `gpus_per_node`."""
        override, _ = split_gpu_request(self.sbatch)
        return override or parse_gpu_request("gpus-per-node", self.gpus_per_node)

    @property
    def task_count_per_node(self) -> int:
        """The number of ranks on each node: as configured, or else one per GPU, or else 1."""
        explicit_count = self.sbatch.get("ntasks-per-node") or self.tasks_per_node
        request = self.gpu_request
        if request.option == "gpus-per-task":  # this option does not determine the node's total
            request = parse_gpu_request("gpus-per-node", self.gpus_per_node)
        return int(explicit_count or request.count or 1)

    @property
    def allows_requeue(self) -> bool:
        """Whether the job may be requeued, which `sbatch` can forbid."""
        return self.sbatch.get("requeue") is not False

    def to_single_task(self, use_gpu: bool) -> Self:
        """Return a copy for one task on one node.

        It has one GPU of the requested type if `use_gpu` is set and this profile requests any, and
        otherwise none.
        """
        request = replace(self.gpu_request, count=min(self.gpu_request.count, int(use_gpu)))
        _, overrides = split_gpu_request(self.sbatch)
        overrides |= {"nodes": "1", "ntasks-per-node": "1"}
        if overrides.get(request.option) is not False:
            overrides = add_gpu_request(overrides, request)
        if not request.count:  # sbatch rejects these in a job without GPUs
            overrides |= {"mem-per-gpu": False, "gpu-bind": False, "gpu-freq": False}
        return self.model_copy(update={"gpus_per_node": "0", "sbatch": overrides})

    def build_sbatch_options(self) -> SbatchOptions:
        """Return the options that the keys imply, replaced or removed by those in `sbatch`."""
        _, overrides = split_gpu_request(self.sbatch)
        has_memory_override = overrides.get("mem-per-cpu") or overrides.get("mem-per-gpu")
        options = {
            **self.model_dump(include={"partition", "account", "qos", "constraint"}),
            "job-name": self.name,
            "nodes": str(self.nodes),
            "ntasks-per-node": str(self.task_count_per_node),
            "cpus-per-task": str(self.cpus_per_task),
            # sbatch accepts only one of the three memory options.
            "mem": f"{self.memory_gb}G" if self.memory_gb and not has_memory_override else None,
            "time": str(self.time_minutes),
            # Omitting --requeue is not enough, since most clusters requeue by default.
            "requeue" if self.allows_requeue else "no-requeue": True,
            **overrides,
        }
        if overrides.get(self.gpu_request.option) is not False:
            options = add_gpu_request(options, self.gpu_request)
        return {name: value for name, value in options.items() if value not in (None, False)}

    def build_submitit_parameters(self) -> dict[str, Any]:
        """Return the keyword arguments of `SlurmExecutor.update_parameters`."""
        options = self.build_sbatch_options()
        srun_arguments = ["--kill-on-bad-exit=1"]
        if "cpus-per-task" in options:  # since Slurm 22.05, srun does not inherit it from the job
            srun_arguments.append(f"--cpus-per-task={options['cpus-per-task']}")
        return {
            # None suppresses the option that submitit would emit by default.
            "job_name": None,
            "wckey": None,
            "time": self.time_minutes if "time" in options else None,
            "signal_delay_s": self.notice_seconds,
            "setup": self.setup,
            "stderr_to_stdout": True,
            "srun_args": srun_arguments,
            "additional_parameters": options,
        }


STRING_KEYS = (
    "name",
    "partition",
    "account",
    "qos",
    "constraint",
    "gpus_per_node",
    "stage",
    "logs",
)
PROFILE_READER = ConfigReader(SlurmProfile, string_keys=STRING_KEYS)


def load_profile(
    profile_path: Path | None, overrides: Mapping[str, Any] | Sequence[str]
) -> SlurmProfile:
    """Return the validated profile.

    Args:
        profile_path: A YAML file. Without one, the keys have their defaults.
        overrides: Values that replace the file's, by key or as `key=value` strings.

    Raises:
        TrajdistError: If the file cannot be read, or a key or value is invalid.
    """
    settings = PROFILE_READER.read_file(profile_path) if profile_path else {}
    if isinstance(overrides, Mapping):
        settings |= PROFILE_READER.parse_mapping(overrides)
    else:
        settings |= PROFILE_READER.parse_arguments(overrides)
    return PROFILE_READER.validate_settings(settings)
