"""The types of the rows in `cases.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from pathlib import Path
from typing import Literal

from trajdist.config.schema import StrategyName

type Settings = Mapping[str, object]  # config overrides by dotted key


@dataclass(frozen=True)
class Layout:
    """The processes that train a case. The cases of one layout share a launch."""

    name: str
    launcher: Literal["pytest", "python", "torchrun"]  # "pytest" is the test's own process
    device: Literal["cpu", "cuda"] = "cpu"
    world_size: int = 1


@dataclass(frozen=True)
class Workload:
    """Everything that determines the result of a run.

    Attributes:
        name: A unique name.
        settings: Overrides on top of `COMMON_SETTINGS` and the optimizer's settings.
        cohort: A key of the `cohort_settings` fixture.
        optimizer: The optimizer, which also selects the tolerance.
    """

    name: str
    settings: Settings = field(default_factory=dict)
    cohort: str = "edge_cases"
    optimizer: Literal["sgd", "adamw"] = "sgd"


class ExecutionPath(Flag):
    """The ways of computing a step that `case_runner.py` observes during a run."""

    NONE = 0
    EAGER = auto()  # a step ran without a graph
    GRAPHS = auto()  # a step replayed CUDA graphs or, on a CPU, their recorded substitute
    MICRO_BATCHES = auto()  # a step had several micro-batches
    COMPILED = auto()  # the backbones were compiled
    CPU_KERNELS = auto()  # a ViT block used `cpu_kernels`
    GROUPS = auto()  # a backbone split its batch into groups


class Fault(Enum):
    """A defect that `case_runner.py` injects."""

    PER_RANK_MEANS = auto()  # each rank computes the MMD from its own means
    CAPTURE_FAILURE = auto()  # the graph capture raises on the last rank


class Expectation(Enum):
    """How a case's weights must compare with those of its reference."""

    CLOSE = auto()  # within the optimizer's tolerance
    IDENTICAL = auto()  # the same bits
    BF16_CLOSE = auto()  # outside that tolerance, but within `BF16_TOLERANCE`
    DIFFERENT = auto()  # far outside that tolerance


IN_PROCESS = Layout("in_process", "pytest")


@dataclass(frozen=True)
class Case:
    """One training run, and what is expected of it.

    Attributes:
        layout: The processes that train it.
        strategy: The value of `train.strategy`.
        workload: What it trains, including the optimizer.
        settings: Overrides that change how the workload is computed, but not its result.
        resumes_from: The case whose checkpoint after step 2 it starts from.
        path: The execution paths that the run must use. On a CPU, `GRAPHS` also turns on the
            recorded substitute for CUDA graphs.
        forbidden_path: The execution paths that the run must not use.
        fault: The defect to inject.
    """

    layout: Layout
    strategy: StrategyName
    workload: Workload
    settings: Settings = field(default_factory=dict)
    resumes_from: "Case | None" = None
    path: ExecutionPath = ExecutionPath.EAGER
    forbidden_path: ExecutionPath = ExecutionPath.NONE
    fault: Fault | None = None

    @property
    def name(self) -> str:
        """The test ID, which is also the name of the run directory."""
        parts = [self.layout.name, self.strategy, self.workload.name]
        parts += [f"{key.rpartition('.')[2]}_{value}" for key, value in self.settings.items()]
        if ExecutionPath.GRAPHS in self.path:
            parts.append("graphs")
        if self.fault:
            parts.append(self.fault.name)
        if self.resumes_from:
            parts += ["from", self.resumes_from.name]
        return "-".join(parts).lower()

    @property
    def expectation(self) -> Expectation:
        """How the final weights must compare with those of `reference`."""
        if self.fault is Fault.PER_RANK_MEANS:
            return Expectation.DIFFERENT
        if self.settings.get("train.precision") == "bf16":
            return Expectation.BF16_CLOSE
        source = self.resumes_from
        execution = (self.layout, self.strategy, self.settings)
        if source and (source.layout, source.strategy, source.settings) == execution:
            return Expectation.IDENTICAL
        return Expectation.CLOSE

    @property
    def reference(self) -> "Case":
        """The case to compare with: the workload in one plain process, or the uninterrupted run."""
        if self.resumes_from and self.expectation is Expectation.IDENTICAL:
            return self.resumes_from
        return Case(IN_PROCESS, "ddp", self.workload)


@dataclass(frozen=True)
class Job:
    """A case, with its settings and paths resolved."""

    case: Case
    override_arguments: list[str]
    source_directory: Path | None  # the run of `case.resumes_from`
