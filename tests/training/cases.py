"""The table of training runs that `test_equivalence.py` compares with their references.

To add a case, add a row to `CPU_CASES`. Its reference is trained automatically. To run only that
row, select its name with `pytest -k`. On two CPU ranks, a row costs about 0.6 s under DDP, 1.5 s
under ZeRO-1 or 2, 2.5 s with graphs and 4 s under ZeRO-3, so the table is not a full product.
"""

from dataclasses import replace

from tests.training.case_types import IN_PROCESS, Case, ExecutionPath, Fault, Layout, Workload
from tests.training.settings import ALL_TEMPORAL_OPTIONS, WIDE_VIT_OPTIONS

CPU_1 = Layout("1xcpu", "python")  # a separate process, with an empty cache of compiled kernels
CPU_2 = Layout("2xcpu", "torchrun", world_size=2)
CPU_3 = Layout("3xcpu", "torchrun", world_size=3)
GPU_1 = Layout("1xcuda", "torchrun", "cuda")
GPU_2 = Layout("2xcuda", "torchrun", "cuda", world_size=2)

# Workloads. The first two train the joint objective with the linear alignment.
SGD = Workload("sgd")
ADAMW = Workload("adamw", optimizer="adamw")
MIXTURE = Workload("mixture", cohort="mixture")

TASK_SETTINGS = ALL_TEMPORAL_OPTIONS | {"train.class_weights": "null"}
ORDINAL = Workload("ordinal", TASK_SETTINGS, cohort="ordinal")
REGRESSION = Workload("regression", TASK_SETTINGS, cohort="regression")
SURVIVAL = Workload("survival", TASK_SETTINGS, cohort="survival")

UNALIGNED = Workload("unaligned", {"align.method": "none"})
KERNEL = Workload("kernel", {"align.method": "kernel", "align.warmup": 0.5})
CONDITIONAL = Workload(
    "conditional", {"align.method": "conditional", "align.teacher_gradient": False}
)
PAIRED = Workload("paired", {"align.method": "paired"})
SHUFFLED = Workload("shuffled", PAIRED.settings | {"align.shuffled": True}, cohort="synthetic")
# The settings of configs/recommended.yaml, with a backbone that trains.
RECOMMENDED_SETTINGS = {
    "temporal.backbone": "shared",
    "align.method": "cross_visit",
    "data.labelled_patients": 5,
    "train.labelled_share": 0.5,
    "train.layer_decay": 0.8,
    "train.head_weight_decay": 0.5,
    "train.prior_bias": True,
    "train.ema": 0.6,
}
CROSS_VISIT = Workload("cross_visit", RECOMMENDED_SETTINGS)
CROSS_VISIT_ADAMW = Workload("cross_visit_adamw", RECOMMENDED_SETTINGS, optimizer="adamw")
SHARED_SHUFFLED = Workload(
    "shared_shuffled", SHUFFLED.settings | {"temporal.backbone": "shared"}, cohort="synthetic"
)

PRETRAINING = Workload(
    "pretraining", {"objective": "pretraining", "pretrain.contrastive_weight": 1}
)
CROSS_VISIT_PRETRAINING = Workload(
    "cross_visit_pretraining", PRETRAINING.settings | {"pretrain.cross_visit_weight": 1}
)
TRAJECTORY = Workload("trajectory", {"objective": "trajectory"})
EARLY_WARNING = Workload("early_warning", ALL_TEMPORAL_OPTIONS, cohort="early_warning")
MEASUREMENTS = Workload("measurements", ALL_TEMPORAL_OPTIONS, cohort="measurements")
ONE_FROZEN = Workload("frozen", {"train.freeze": "[temporal.backbone]"})
BOTH_FROZEN = Workload("heads", {"train.freeze": "[snapshot.backbone, temporal.backbone]"})
# A large `lora_alpha` gives the adapters a measurable part of the update within five steps.
LORA_SETTINGS = {"snapshot.lora_rank": 3, "snapshot.lora_alpha": 30, "train.ema": 0.6}
LORA = Workload(
    "lora", LORA_SETTINGS | {"snapshot.options": WIDE_VIT_OPTIONS, "temporal.frozen_blocks": 2}
)

# Visits as snapshots. `SAMPLED_VISITS` trains on 4 slices of each larger visit.
VISITS = Workload("visits", {"snapshot.unit": "visit", "align.method": "paired"}, cohort="bags")
SAMPLED_VISITS = Workload(
    "sampled_visits", {"snapshot.unit": "visit", "data.max_visit_images": 4}, cohort="volumes"
)
FEATURE_VISITS = Workload("feature_visits", {"snapshot.unit": "visit"}, cohort="features")

WIDE_VIT = Workload("wide", {"snapshot.options": WIDE_VIT_OPTIONS})
# Both backbones share their compiled kernels, which take long to build on a CPU.
TWO_VITS = Workload(
    "two_vits",
    WIDE_VIT.settings
    | {"temporal.backbone": "vit_tiny_patch16_224", "temporal.options": WIDE_VIT_OPTIONS},
)
# ResNet-18 has the 7×7 stem that compilation reformulates.
RESNET_OPTIONS = "{layers: [1, 1, 1, 1], channels: [8, 8, 8, 8]}"
RESNET = Workload(
    "resnet",
    WIDE_VIT.settings | {"temporal.backbone": "resnet18", "temporal.options": RESNET_OPTIONS},
)

TASK_WORKLOADS = [ORDINAL, REGRESSION, SURVIVAL]
ALIGNMENT_WORKLOADS = [KERNEL, CONDITIONAL, SHUFFLED, PAIRED]
OBJECTIVE_WORKLOADS = [PRETRAINING, TRAJECTORY, EARLY_WARNING, MEASUREMENTS]
MODEL_WORKLOADS = [ONE_FROZEN, BOTH_FROZEN, WIDE_VIT]

# Settings. A case with `train.micro_batch` must also use `ExecutionPath.MICRO_BATCHES`.
MICRO = {"train.micro_batch": 3}
MICRO_OF_ONE = {"train.micro_batch": 1}  # for a cohort with at most 3 images per rank and step
MICRO_IN_SOME_STEPS = {"train.micro_batch": 5}  # the other steps fit in one pass, and are captured
LOW_MEMORY = {"train.micro_batch": 2, "train.activation_checkpointing": True, "data.workers": 2}
BF16 = {"train.precision": "bf16"}
COMPILE = {"train.compile": True}
NO_GRAPHS = {"train.cuda_graphs": False}

EAGER = ExecutionPath.EAGER
GRAPHS = ExecutionPath.GRAPHS
COMPILED = ExecutionPath.COMPILED
CPU_FAST_PATHS = ExecutionPath.CPU_KERNELS | ExecutionPath.GROUPS


def build_resumed_case(source, layout=None, strategy=None):
    """Return a case that resumes from `source`, by default with the same layout and strategy."""
    layout, strategy = layout or source.layout, strategy or source.strategy
    return Case(layout, strategy, source.workload, resumes_from=source)


CPU_CASES = [
    # Every strategy on 2 and 3 ranks, with each optimizer, in one pass and with micro-batches.
    DDP_2_SGD := Case(CPU_2, "ddp", SGD),
    ZERO1_2_SGD := Case(CPU_2, "zero1", SGD),
    ZERO2_2_SGD := Case(CPU_2, "zero2", SGD),
    ZERO3_2_SGD := Case(CPU_2, "zero3", SGD),
    DDP_2_ADAMW := Case(CPU_2, "ddp", ADAMW, MICRO),
    ZERO1_2_ADAMW := Case(CPU_2, "zero1", ADAMW, MICRO),
    ZERO2_2_ADAMW := Case(CPU_2, "zero2", ADAMW, MICRO),
    ZERO3_2_ADAMW := Case(CPU_2, "zero3", ADAMW, MICRO),
    Case(CPU_3, "ddp", SGD, MICRO),
    Case(CPU_3, "zero1", SGD, MICRO),
    Case(CPU_3, "zero2", SGD, MICRO),
    DDP_3_ADAMW := Case(CPU_3, "ddp", ADAMW),
    ZERO1_3_ADAMW := Case(CPU_3, "zero1", ADAMW),
    ZERO2_3_ADAMW := Case(CPU_3, "zero2", ADAMW),
    ZERO3_3_ADAMW := Case(CPU_3, "zero3", ADAMW),
    # Micro-batches in one process, and with loader workers and activation checkpointing.
    Case(IN_PROCESS, "ddp", ADAMW, MICRO),
    Case(IN_PROCESS, "ddp", SGD, LOW_MEMORY),
    Case(CPU_2, "ddp", SGD, LOW_MEMORY),
    Case(CPU_2, "zero2", SGD, LOW_MEMORY),
    Case(CPU_2, "zero3", SGD, LOW_MEMORY),
    # Resuming with the same layout and strategy gives the same bits.
    build_resumed_case(DDP_2_SGD),
    build_resumed_case(ZERO1_2_SGD),
    build_resumed_case(ZERO2_2_SGD),
    build_resumed_case(ZERO3_2_SGD),
    build_resumed_case(DDP_3_ADAMW),
    build_resumed_case(ZERO1_3_ADAMW),
    build_resumed_case(ZERO2_3_ADAMW),
    build_resumed_case(ZERO3_3_ADAMW),
    build_resumed_case(Case(IN_PROCESS, "ddp", PRETRAINING)),
    build_resumed_case(Case(IN_PROCESS, "ddp", TRAJECTORY)),
    build_resumed_case(Case(IN_PROCESS, "ddp", EARLY_WARNING)),
    build_resumed_case(Case(IN_PROCESS, "ddp", MEASUREMENTS)),
    build_resumed_case(Case(IN_PROCESS, "ddp", ONE_FROZEN)),
    build_resumed_case(Case(IN_PROCESS, "ddp", BOTH_FROZEN)),
    build_resumed_case(Case(IN_PROCESS, "ddp", WIDE_VIT)),
    # Resuming on another layout, in mid-epoch. All strategies write one checkpoint format, so each
    # is tested as a reader and as a writer, and not in every pair.
    build_resumed_case(Case(IN_PROCESS, "ddp", ADAMW), CPU_2, "ddp"),
    build_resumed_case(Case(IN_PROCESS, "ddp", ADAMW), CPU_2, "zero2"),
    build_resumed_case(ZERO3_2_ADAMW, CPU_3, "ddp"),
    build_resumed_case(DDP_2_ADAMW, CPU_3, "zero1"),
    build_resumed_case(ZERO1_2_ADAMW, CPU_3, "zero2"),
    build_resumed_case(ZERO2_2_ADAMW, CPU_3, "zero3"),
    build_resumed_case(DDP_2_SGD, IN_PROCESS, "ddp"),
    build_resumed_case(ZERO1_2_SGD, IN_PROCESS, "ddp"),
    build_resumed_case(ZERO2_2_SGD, IN_PROCESS, "ddp"),
    build_resumed_case(ZERO3_2_SGD, IN_PROCESS, "ddp"),
    build_resumed_case(DDP_3_ADAMW, IN_PROCESS, "ddp"),
    build_resumed_case(ZERO1_3_ADAMW, IN_PROCESS, "ddp"),
    build_resumed_case(ZERO2_3_ADAMW, IN_PROCESS, "ddp"),
    build_resumed_case(ZERO3_3_ADAMW, IN_PROCESS, "ddp"),
    # The mixture of cohorts and every task, under DDP and under ZeRO.
    Case(CPU_2, "ddp", MIXTURE, MICRO),
    Case(CPU_2, "zero2", MIXTURE, MICRO),
    Case(CPU_2, "ddp", ORDINAL, MICRO),
    Case(CPU_2, "zero1", ORDINAL, MICRO),
    Case(CPU_2, "ddp", REGRESSION, MICRO),
    Case(CPU_2, "zero2", REGRESSION, MICRO),
    Case(CPU_2, "ddp", SURVIVAL, MICRO),
    Case(CPU_2, "zero2", SURVIVAL, MICRO),
    # Every other alignment, under DDP and under ZeRO.
    Case(CPU_2, "ddp", UNALIGNED, MICRO),
    Case(CPU_2, "zero2", UNALIGNED, MICRO),
    Case(CPU_2, "ddp", KERNEL, MICRO),
    Case(CPU_2, "zero1", KERNEL, MICRO),
    Case(CPU_2, "ddp", CONDITIONAL, MICRO),
    Case(CPU_2, "zero1", CONDITIONAL, MICRO),
    Case(CPU_2, "ddp", PAIRED, MICRO),
    Case(CPU_2, "zero2", PAIRED, MICRO),
    Case(CPU_2, "ddp", SHUFFLED, MICRO),
    Case(CPU_2, "zero2", SHUFFLED, MICRO),
    # Every other objective, and frozen backbones, under DDP and under ZeRO.
    Case(CPU_2, "ddp", PRETRAINING, MICRO),
    Case(CPU_2, "zero3", PRETRAINING, MICRO),
    Case(CPU_2, "ddp", TRAJECTORY, MICRO),
    Case(CPU_2, "zero2", TRAJECTORY, MICRO),
    Case(CPU_2, "ddp", EARLY_WARNING, MICRO_OF_ONE),
    Case(CPU_2, "zero3", EARLY_WARNING, MICRO_OF_ONE),
    Case(CPU_2, "ddp", MEASUREMENTS),
    Case(CPU_2, "zero3", MEASUREMENTS),
    Case(CPU_2, "ddp", ONE_FROZEN, MICRO),
    Case(CPU_2, "zero2", ONE_FROZEN, MICRO),
    Case(CPU_2, "ddp", BOTH_FROZEN, MICRO),
    Case(CPU_2, "zero3", BOTH_FROZEN, MICRO),
    # The cross-visit term with a shared backbone, and the weight average through checkpoints.
    DDP_3_CROSS_VISIT := Case(CPU_3, "ddp", CROSS_VISIT, path=GRAPHS),
    ZERO2_2_CROSS_VISIT := Case(CPU_2, "zero2", CROSS_VISIT, MICRO),
    ZERO3_2_CROSS_VISIT := Case(CPU_2, "zero3", CROSS_VISIT_ADAMW),
    build_resumed_case(ZERO3_2_CROSS_VISIT),
    build_resumed_case(ZERO2_2_CROSS_VISIT, CPU_3, "zero1"),
    build_resumed_case(DDP_3_CROSS_VISIT, IN_PROCESS, "ddp"),
    Case(CPU_2, "ddp", SHARED_SHUFFLED, MICRO),
    Case(CPU_2, "ddp", CROSS_VISIT_PRETRAINING, path=GRAPHS),
    # LoRA in the snapshot backbone, and frozen blocks in the other. They share one launch, because
    # each rank takes seconds to import peft.
    ZERO3_2_LORA := Case(CPU_2, "zero3", LORA),
    Case(CPU_2, "zero2", LORA, MICRO, forbidden_path=ExecutionPath.CPU_KERNELS),
    Case(CPU_2, "ddp", LORA, path=GRAPHS),
    build_resumed_case(ZERO3_2_LORA, CPU_2, "zero1"),
    # Pooled visits, most of which span micro-batches.
    Case(CPU_2, "ddp", VISITS, MICRO),
    Case(CPU_2, "zero3", SAMPLED_VISITS, MICRO),
    Case(CPU_3, "zero2", VISITS, MICRO),
    Case(CPU_3, "ddp", VISITS, path=GRAPHS),
    Case(CPU_2, "zero1", FEATURE_VISITS, {"train.micro_batch": 70}),
    Case(CPU_2, "ddp", FEATURE_VISITS, path=GRAPHS),
    build_resumed_case(Case(IN_PROCESS, "ddp", SAMPLED_VISITS)),
    # The CPU's fast paths, in fp32 and in bf16. ZeRO-3 must turn them off, because its hooks gather
    # a layer's weights only when the layer is called.
    Case(CPU_2, "ddp", WIDE_VIT, path=CPU_FAST_PATHS),
    Case(CPU_2, "zero2", WIDE_VIT, path=CPU_FAST_PATHS),
    Case(CPU_2, "ddp", WIDE_VIT, MICRO, path=ExecutionPath.CPU_KERNELS),
    Case(CPU_2, "ddp", WIDE_VIT, BF16, path=CPU_FAST_PATHS),
    Case(CPU_2, "zero2", WIDE_VIT, BF16, path=CPU_FAST_PATHS),
    Case(CPU_2, "zero3", WIDE_VIT, BF16, forbidden_path=CPU_FAST_PATHS),
    Case(CPU_1, "ddp", TWO_VITS, COMPILE, path=COMPILED),
    # Padded steps, replayed from recordings. `test_static_step.py` has the remaining tasks and
    # alignments, in one process.
    Case(CPU_3, "ddp", SGD, path=GRAPHS),
    Case(CPU_3, "ddp", PRETRAINING, path=GRAPHS),
    Case(CPU_3, "ddp", EARLY_WARNING, path=GRAPHS),
    Case(CPU_2, "ddp", TRAJECTORY, path=GRAPHS),
    Case(CPU_2, "ddp", MEASUREMENTS, path=GRAPHS),
    Case(CPU_2, "ddp", MIXTURE, path=GRAPHS),
    Case(CPU_2, "ddp", SURVIVAL, path=GRAPHS),
    Case(CPU_2, "ddp", SHUFFLED, path=GRAPHS),
    Case(CPU_2, "ddp", ONE_FROZEN, path=GRAPHS),
    Case(CPU_2, "ddp", BOTH_FROZEN, path=GRAPHS),
    Case(CPU_2, "ddp", WIDE_VIT, path=GRAPHS | CPU_FAST_PATHS),
    Case(CPU_2, "ddp", ADAMW, MICRO_IN_SOME_STEPS, path=GRAPHS | EAGER),
    Case(CPU_3, "ddp", SGD, forbidden_path=GRAPHS, fault=Fault.CAPTURE_FAILURE),
    # The control: the usual mistake must be far outside the tolerance.
    Case(CPU_2, "ddp", SGD, fault=Fault.PER_RANK_MEANS),
    Case(CPU_3, "ddp", SGD, fault=Fault.PER_RANK_MEANS),
]

STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
# The task and the alignment that each strategy trains on a GPU.
GPU_WORKLOADS = {
    "ddp": [ORDINAL, KERNEL],
    "zero1": [REGRESSION, CONDITIONAL],
    "zero2": [SURVIVAL, SHUFFLED],
    "zero3": [SURVIVAL, PAIRED],
}


def list_shareable_gpu_cases(layout):
    """List the cases that also run when the ranks share one GPU, where collectives are slow."""
    captured_workloads = [SGD, MIXTURE, SURVIVAL, PAIRED, SHUFFLED, VISITS, CROSS_VISIT, LORA]
    captured_workloads += [*OBJECTIVE_WORKLOADS, *MODEL_WORKLOADS]
    return [
        *(Case(layout, strategy, ADAMW, MICRO) for strategy in STRATEGIES),
        *(Case(layout, "ddp", workload, path=GRAPHS) for workload in captured_workloads),
        Case(layout, "ddp", ADAMW, MICRO_IN_SOME_STEPS, path=GRAPHS | EAGER),
        Case(layout, "ddp", SGD, forbidden_path=GRAPHS, fault=Fault.CAPTURE_FAILURE),
        Case(layout, "ddp", SGD, NO_GRAPHS, forbidden_path=GRAPHS),
        Case(layout, "ddp", RESNET, COMPILE, path=COMPILED | GRAPHS),
        Case(layout, "zero2", RESNET, COMPILE, path=COMPILED | EAGER),
    ]


def list_exclusive_gpu_cases(layout, strategy):
    """List the cases of `strategy` that need one GPU per rank."""
    workloads = [SGD, MIXTURE, *GPU_WORKLOADS[strategy]]
    sgd_case = Case(layout, strategy, SGD, path=GRAPHS if strategy == "ddp" else EAGER)
    adamw_case = replace(sgd_case, workload=ADAMW)
    cases = [
        sgd_case,
        adamw_case,
        build_resumed_case(sgd_case, IN_PROCESS, "ddp"),
        build_resumed_case(adamw_case, IN_PROCESS, "ddp"),
        replace(sgd_case, workload=WIDE_VIT, settings=BF16),
        Case(layout, strategy, SGD, LOW_MEMORY),
        *(Case(layout, strategy, workload, MICRO) for workload in workloads),
    ]
    if strategy != "zero1":  # ZeRO-1 uses ZeRO-2's optimizer, with unsharded gradients
        workloads = [PRETRAINING, TRAJECTORY, *MODEL_WORKLOADS]
        cases += [Case(layout, strategy, workload, MICRO) for workload in workloads]
        cases.append(Case(layout, strategy, EARLY_WARNING, MICRO_OF_ONE))
        cases.append(replace(sgd_case, workload=MEASUREMENTS))  # it has no images to split
    return [case for case in cases if case not in list_shareable_gpu_cases(layout)]


ONE_GPU_CASES = [
    *list_shareable_gpu_cases(GPU_1),
    *list_shareable_gpu_cases(GPU_2),
    *(case for strategy in STRATEGIES for case in list_exclusive_gpu_cases(GPU_1, strategy)),
]
TWO_GPU_CASES = [
    case for strategy in STRATEGIES for case in list_exclusive_gpu_cases(GPU_2, strategy)
]

ALL_CASES = [*CPU_CASES, *ONE_GPU_CASES, *TWO_GPU_CASES]
assert len({case.name for case in ALL_CASES}) == len(ALL_CASES), "two cases have the same name"
