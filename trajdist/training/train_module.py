"""The model, objective, data and optimizer of one rank, and the training step on them."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trajdist.artifacts.checkpoints import Checkpoint
from trajdist.artifacts.feature_cache import open_feature_caches
from trajdist.artifacts.weights import ModelInfo
from trajdist.cohort.index import IntArray
from trajdist.config.schema import Config
from trajdist.data.batch import Batch, BatchShape, build_empty_batch
from trajdist.data.loader import count_default_workers, load_batches, load_scoring_batches
from trajdist.data.mixture import TrainingData
from trajdist.data.planner import BatchPlanner
from trajdist.distributed import collectives
from trajdist.distributed.ddp import DDPStrategy, StaticDDPStrategy
from trajdist.distributed.runtime import Runtime
from trajdist.distributed.strategy import Strategy
from trajdist.distributed.zero import ZeroStrategy
from trajdist.errors import DivergenceError
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import find_backbones
from trajdist.models.encoders.precomputed import bypass_backbones
from trajdist.objectives.base import AnyObjective
from trajdist.objectives.module import ObjectiveModule
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task
from trajdist.tasks.class_weights import compute_class_weights
from trajdist.training.cached_features import attach_cached_features, check_feature_cache_settings
from trajdist.training.compilation import compile_backbones, enable_grouped_forward
from trajdist.training.cuda_graphs import CapturedStep, translate_cuda_errors
from trajdist.training.execution import plan_execution
from trajdist.training.flops import measure_image_flops
from trajdist.training.gradient_cache import run_train_step, seed_dropout
from trajdist.training.graph_verification import GraphRejectedError, GraphVerifier
from trajdist.training.initialization import build_initial_model
from trajdist.training.memory_estimator import estimate_micro_batch_size
from trajdist.training.optimizer import build_optimizer, compute_lr_factor, set_lr
from trajdist.training.provenance import count_split_samples
from trajdist.training.weight_average import DeployedWeights
from trajdist.utils.logging import get_logger
from trajdist.utils.streams import HostCopy

logger = get_logger(__name__)

# The passes that measure memory and FLOPs avoid cuDNN's attention, which takes half a second to
# build its kernel for each batch size.
PROBE_ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class TrainModule:
    """Everything that one rank needs to take a training step. All ranks must construct it.

    Args:
        config: The run's config.
        training_data: The run's objective and cohorts.
        runtime: The device, precision and sharding.
        checkpoint: The checkpoint to resume from, or None to start a new run.

    Attributes:
        completed_steps: The number of steps taken, including those before the checkpoint.
        calibration: The calibration of the current weights, if they have been validated.
        has_stopped_early: Whether `validation.stop_after` has ended the run.
        deployed_weights: The weights to validate and to save as the run's result.
        progress: A scalar on the device, the fraction of the run up to the latest step.
        unchecked_steps: The step number, and the loss and gradient norm, of each step that
            `check_steps_finite` has not read yet.
        captured_steps: The CUDA graphs of each padded batch shape.
    """

    def __init__(
        self,
        config: Config,
        training_data: TrainingData,
        runtime: Runtime,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.config = config
        self.runtime = runtime
        self.device = runtime.device
        set_determinism(config.train.deterministic)
        model = self._build_model(training_data, checkpoint)
        if config.data.feature_cache and not training_data.main_cohort.is_for_study:
            check_feature_cache_settings(config, model)
            caches = open_feature_caches(config.data.feature_cache, model, runtime.uses_bf16)
            training_data = attach_cached_features(training_data, caches)
            bypass_backbones(model)
        self.training_data = training_data
        self.cohort = training_data.main_cohort
        self.planner = BatchPlanner(
            training_data, config, collectives.get_rank(), collectives.get_world_size()
        )
        self.total_steps = self.planner.total_steps
        model_info = checkpoint.read_model_info() if checkpoint else None
        self.completed_steps = model_info.step if model_info else 0
        self.calibration = model_info.calibration if model_info else None
        self.has_stopped_early = False

        self.objective = self._build_objective(model)
        self.progress = torch.zeros((), device=self.device)
        self.unchecked_steps: deque[tuple[int, HostCopy]] = deque()
        self.captured_steps: dict[BatchShape, CapturedStep] = {}
        self._prepare_backbones()
        self.strategy: Strategy = self._build_strategy()
        self.deployed_weights = DeployedWeights(self.strategy, self.objective, self.cohort)
        if checkpoint:
            self._restore_optimizer(checkpoint)
        if self.execution_plan.uses_cuda_graphs:
            self._capture_steps()

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host launches a step before it reads the previous step's results."""
        return self.device.type == "cuda"

    def is_device_idle(self) -> bool:
        """Return whether the device has completed every step that was launched."""
        return all(values.is_ready() for _, values in self.unchecked_steps)

    def load_training_batches(self, steps: Sequence[int]) -> Iterator[Batch]:
        """Return this rank's batches for the zero-based `steps`, on the device."""
        buckets = self.execution_plan.buckets
        return load_batches(
            self.planner.plan_training_steps,
            steps,
            self.config,
            self.device,
            self.objective.extra_random_value_count,
            buckets.padding if buckets else None,
            count_default_workers(self.device),
        )

    def step(self, batch: Batch) -> dict[str, Tensor | float]:
        """Take one optimizer step on `batch`.

        It sets the learning rate, increments `completed_steps` and clears `calibration`.

        Returns:
            The scalar terms to log, by name. They are valid only until the next step.

        Raises:
            DivergenceError: If the gradient is not finite. On a GPU, the next call raises it.
        """
        step = self.completed_steps + 1
        lr_factor = compute_lr_factor(step, self.total_steps, self.config.train.warmup)
        set_lr(self.strategy.optimizer, lr_factor)
        self.progress.fill_(step / self.total_steps)
        if batch.shape in self.captured_steps:
            seed_dropout(self.config.seed, step, micro_batch_index=0)
            terms, outputs = self.captured_steps[batch.shape].replay_graphs(batch)
        else:
            terms, outputs = run_train_step(
                self.strategy, self.objective, batch, self.progress, step
            )
        loss_and_norm = HostCopy(torch.stack([terms["loss"], terms["grad_norm"]]))
        self.unchecked_steps.append((step, loss_and_norm))
        diagnostics = (
            self.objective.compute_diagnostics(outputs, batch) if self.should_log_step(step) else {}
        )
        self.completed_steps = step
        self.calibration = None
        self.check_steps_finite(skip_latest=self.is_asynchronous)
        return {**terms, **diagnostics, "lr": self.config.train.lr * lr_factor}

    def translate_errors(self) -> AbstractContextManager[None]:
        """Return `translate_cuda_errors()` if the run uses CUDA graphs, or else a no-op context."""
        return translate_cuda_errors() if self.execution_plan.uses_cuda_graphs else nullcontext()

    def should_log_step(self, step: int) -> bool:
        """Return whether `step` is the first, the last or a multiple of `log.every`."""
        return step % self.config.log.every == 0 or step in (1, self.total_steps)

    def is_interval_due(self, interval_steps: int) -> bool:
        """Return whether the latest step is the last one or a multiple of `interval_steps`."""
        step = self.completed_steps
        return step % interval_steps == 0 or step == self.total_steps

    def check_steps_finite(self, skip_latest: bool = False) -> None:
        """Wait for the launched steps and check their gradients. Call it before saving.

        Args:
            skip_latest: Whether to leave the latest step unchecked, so that a GPU stays busy.

        Raises:
            DivergenceError: If a step's gradient was not finite.
        """
        while len(self.unchecked_steps) > skip_latest:
            step, values = self.unchecked_steps.popleft()
            loss, norm = values.read_values()
            if not math.isfinite(norm):
                raise DivergenceError(
                    f"the loss ({loss:.4g}) or the gradient of step {step} is not finite, "
                    "and was not applied. Try a lower train.lr, with another out=."
                )

    def load_evaluation_batches(self, patient_indices: IntArray) -> Iterator[Batch]:
        """Return this rank's unaugmented batches of the main cohort's `patient_indices`."""
        return load_scoring_batches(
            self.cohort,
            self.config,
            self.training_data.requirements.usage,
            patient_indices,
            self.device,
        )

    def build_model_info(self, selection_score: list[float] | None = None) -> ModelInfo:
        """Return the metadata to store with the current weights.

        Args:
            selection_score: The validation score, if the weights are saved as the best ones.
        """
        spec = self.objective.model.spec
        fingerprints = [source.cohort.fingerprint for source in self.planner.sources]
        return ModelInfo(
            spec=spec,
            step=self.completed_steps,
            cohorts=fingerprints,
            score=selection_score,
            data=self._split_counts,
            calibration=self.calibration,
            has_stopped_early=self.has_stopped_early,
        )

    @cached_property
    def _split_counts(self) -> dict[str, dict[str, int]]:
        """The patient and image counts of each split, for the model card."""
        return count_split_samples(self.training_data)

    def _build_model(self, training_data: TrainingData, checkpoint: Checkpoint | None) -> Model:
        """Load or initialize the model, freeze what is not trained, and move it to the device."""
        if checkpoint:
            model = checkpoint.load_model()
        else:
            model = build_initial_model(self.config, training_data)
        for module_name in self.config.train.freeze:
            model.freeze_submodule(module_name)
        model.to(self.device).freeze_unused_parameters()
        if self.config.train.activation_checkpointing:
            model.enable_activation_checkpointing()
        return model

    def _build_objective(self, model: Model) -> AnyObjective:
        """Build the objective and its task, with class weights unless it uses a linear probe."""
        objective_class: type[AnyObjective] = OBJECTIVES[model.spec.objective]
        class_weights = None
        if not objective_class.uses_linear_probe:
            class_weights = compute_class_weights(
                self.planner.sources, self.config.train, model.spec.pools_visits
            )
        if class_weights is not None:
            class_weights = class_weights.to(self.device)
        task = build_task(model.spec, class_weights)
        return objective_class(model, task, self.config, self.runtime.uses_bf16)

    def _build_strategy(self) -> Strategy:
        """Build the optimizer and its strategy: static DDP for padded batches, or ZeRO, or DDP."""
        strategy_class: type[Strategy] = DDPStrategy
        if self.execution_plan.buckets:
            strategy_class = StaticDDPStrategy
        elif self.runtime.sharding.uses_deepspeed:
            strategy_class = ZeroStrategy
        module = ObjectiveModule(self.objective)
        optimizer = build_optimizer(self.objective.model, self.config.train)
        return strategy_class(self.runtime.accelerator, module, optimizer, self.config.train.clip)

    def _prepare_backbones(self) -> None:
        """Choose the micro-batch size and the execution plan, before a strategy adds its hooks.

        It sets `execution_plan`, `image_flops` and, unless `train.micro_batch` is set,
        `planner.micro_batch_size`. It then compiles the backbones or, if they use the CPU kernels,
        enables their grouped forward pass.
        """
        config, objective, runtime = self.config.train, self.objective, self.runtime
        is_on_gpu = self.device.type == "cuda"
        uses_cpu_kernels = not (is_on_gpu or config.compile or runtime.sharding.needs_layer_hooks)
        # The kernels affect the memory of a pass, so they are chosen before it is measured.
        for backbone in find_backbones(objective.model):
            backbone.policy.uses_cpu_kernels = uses_cpu_kernels
        with sdpa_kernel(PROBE_ATTENTION_BACKENDS):
            if not config.micro_batch:
                self.planner.micro_batch_size = estimate_micro_batch_size(objective, runtime)
            counts_flops = is_on_gpu and find_backbones(objective.model)
            self.image_flops = measure_image_flops(objective, self.device) if counts_flops else None
            self.execution_plan = plan_execution(objective, self.planner, runtime)
        if self.execution_plan.uses_compilation:
            # `image_count` is a power of two, so that similar runs share their cached kernels.
            mean_image_count = max(self.planner.estimate_mean_micro_batch_size(), 2)
            image_count = 2 ** round(math.log2(mean_image_count))
            is_compiled = compile_backbones(objective, image_count, self.device)
            self.execution_plan = replace(self.execution_plan, uses_compilation=is_compiled)
        elif uses_cpu_kernels:
            enable_grouped_forward(objective.model)

    def _capture_steps(self) -> None:
        """Capture the CUDA graphs, or fall back to eager steps if they fail verification.

        It sets `captured_steps`, or updates `execution_plan` after a fallback. It then empties the
        CUDA cache and resets the peak memory statistics.
        """
        assert isinstance(self.strategy, StaticDDPStrategy) and self.execution_plan.buckets
        try:
            with self.translate_errors():
                verifier = GraphVerifier(self.strategy, self.objective, self.progress)
                self.captured_steps = verifier.capture_steps(
                    self.planner, self.execution_plan.buckets
                )
                del verifier  # frees its copy of the weights and the optimizer state
        except GraphRejectedError as error:
            if collectives.is_main_rank():
                logger.warning(f"training continues without CUDA graphs: {error}")
            buckets = self.execution_plan.buckets if self.config.train.pad_batches else None
            reason = "the graphs failed their check"
            self.execution_plan = replace(
                self.execution_plan, buckets=buckets, uses_cuda_graphs=False, eager_reason=reason
            )
        torch.cuda.empty_cache()  # the eager steps' blocks belong to the capture's streams
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        """Load the optimizer state from `checkpoint`.

        State tensors are allocated lazily, so first run one step on an empty batch with `lr=0`.
        """
        if not isinstance(self.strategy, StaticDDPStrategy):  # which allocates them eagerly
            set_lr(self.strategy.optimizer, 0)
            empty_batch = build_empty_batch(self.cohort, self.device)
            run_train_step(self.strategy, self.objective, empty_batch, self.progress, step=0)
        self.strategy.load_optimizer_state(checkpoint.read_optimizer_state(), self.completed_steps)


def set_determinism(is_deterministic: bool) -> None:
    """Enable or disable PyTorch's deterministic algorithms for the whole process.

    Enabling them also sets `CUBLAS_WORKSPACE_CONFIG`, unless it is set already.
    """
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as cuBLAS requires for it
    # The setter imports Inductor, which is slow, so it is called only to change the setting.
    if is_deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(is_deterministic)
