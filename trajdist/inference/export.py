"""Export of the snapshot branch to ONNX, with a parity check against PyTorch."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.nn import functional

from trajdist.data.transforms import to_model_input
from trajdist.errors import TrajdistError
from trajdist.inference.ensemble import align_outputs
from trajdist.inference.model_card import render_model_card
from trajdist.inference.model_card_notes import merge_notes, read_model_card
from trajdist.inference.predictor import Predictor, load_predictor, resolve_member_paths
from trajdist.models.spec import ModelSpec
from trajdist.tasks.base import Task, apply_calibration
from trajdist.utils.files import check_output_path, write_atomically, write_text
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

ONNX_OPSET_VERSION = 18
PARITY_TOLERANCE = 1e-4
PARITY_BATCH_SIZES = (1, 5)


class OnnxExportModule(nn.Module):
    """The exported graph: resizing, the snapshot branch, calibration and the task's outputs.

    For an ensemble, it averages the outputs and the attention of the members.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor
        self.branches = nn.ModuleList(member.snapshot_branch for member in predictor.members)

    def forward(self, images: Tensor, positions: Tensor | None = None) -> tuple[Tensor, ...]:
        """Map uint8 images [n, 3, stored_size, stored_size] or features to outputs [n, outputs].

        A model of visits returns outputs [1, outputs] and attention [n]. It takes the slices'
        `positions` [n] if `spec.has_slice_positions`.
        """
        member_outputs = [
            _forward_member(member, branch, images, positions, self.predictor.task)
            for member, branch in zip(self.predictor.members, self.branches, strict=True)
        ]
        if len(member_outputs) == 1:
            return member_outputs[0]
        return tuple(
            torch.stack(values).mean(dim=0) for values in zip(*member_outputs, strict=True)
        )


def _forward_member(
    member: Predictor, branch: Any, images: Tensor, positions: Tensor | None, first_task: Task
) -> tuple[Tensor, ...]:
    """Return the result of `OnnxExportModule.forward` for one model, whose branch is `branch`."""
    features = images
    attention: list[Tensor] = []
    if not member.spec.input_feature_width:
        features = branch.backbone(to_model_input(images, member.spec.image_size))
    if branch.pooling is not None:
        features, *attention = branch.pooling.pool_visit(features, positions)
    _, logits = branch(features)
    outputs = member.task.compute_outputs(apply_calibration(logits, member.calibration))
    return align_outputs(outputs, member.task, first_task), *attention


def export_onnx(
    run_paths: Path | Sequence[Path],
    weights_name: str | None,
    output_path: Path,
    overwrite: bool = False,
    fit_ensemble_thresholds: Callable[[], dict[str, float]] = dict,
) -> None:
    """Write the snapshot branch of a run or an ensemble as one ONNX model, with a model card.

    The card is `OUTPUT.md`, and keeps the notes that a user added to an earlier card. The weights
    of a model above 1.5 GB are written to `OUTPUT.data`.

    Args:
        run_paths: A run directory or a weights file, or those of an ensemble's members.
        weights_name: "best", "last", or None for the run's default weights.
        output_path: The `.onnx` file to write.
        overwrite: Whether to replace files that are not earlier exports.
        fit_ensemble_thresholds: Returns the thresholds of an ensemble, by class or finding. It may
            be slow, so it is called after the paths and the members have been checked.

    Raises:
        TrajdistError: If an output path is in use, the backbone cannot be exported, or the
            exported model differs from PyTorch's by more than `PARITY_TOLERANCE`.
    """
    if output_path.suffix.lower() != ".onnx":
        raise TrajdistError(f"--out {output_path} must be a .onnx file")
    input_paths = resolve_member_paths(run_paths, weights_name)
    card_path = output_path.with_name(f"{output_path.name}.md")
    data_path = output_path.resolve().with_name(f"{output_path.resolve().name}.data")
    check_output_path(
        output_path, lambda path: _read_exported_model(path) is not None, input_paths, overwrite
    )
    check_output_path(card_path, lambda path: bool(read_model_card(path)), input_paths, overwrite)
    owns_data_file = data_path.exists() and _has_data_file_reference(output_path, data_path.name)
    predictor = load_predictor(input_paths, device="cpu")
    if len(predictor.members) > 1:
        predictor.calibration.thresholds = fit_ensemble_thresholds()
    export_module = OnnxExportModule(predictor).eval()
    with write_atomically(output_path) as temporary_path:
        # Above 1.5 GB, PyTorch moves the weights to NAME.data regardless of `external_data`.
        _convert_to_onnx(export_module).save(temporary_path, external_data=False)
        parity_error = _compute_parity_error(temporary_path, export_module)
        if not parity_error <= PARITY_TOLERANCE:
            raise TrajdistError(
                f"the ONNX model differs from PyTorch's by {parity_error:.1e}, above the tolerance "
                f"of {PARITY_TOLERANCE:.0e}, and was discarded"
            )
        temporary_data_path = temporary_path.with_name(data_path.name)
        if has_data_file := temporary_data_path.exists():
            check_output_path(data_path, lambda _: owns_data_file, input_paths, overwrite)
            with write_atomically(data_path) as staged_data_path:
                temporary_data_path.replace(staged_data_path)
                # Remove the old graph first, so that a crash cannot pair it with the new weights.
                output_path.resolve().unlink(missing_ok=True)
    if owns_data_file and not has_data_file:
        data_path.unlink()
    data_file_name = data_path.name if has_data_file else None
    card = render_model_card(
        input_paths,
        output_path.name,
        parity_error,
        data_file_name,
        predictor.calibration.thresholds,
    )
    write_text(card_path, merge_notes(card, read_model_card(card_path) or ""))
    logger.info(
        f"{output_path} agrees with PyTorch within {parity_error:.1e}. "
        f"Its model card is {card_path}"
    )
    if has_data_file:
        logger.info(f"Its weights are in {data_path}. Keep the two files in one directory.")


def _read_exported_model(path: Path) -> Any:
    """Return the ONNX model at `path` if `export_onnx` wrote it, and otherwise None."""
    try:
        model = ir.load(path, format="protobuf")
    except Exception:  # protobuf and onnx_ir each have their own exception types
        return None
    return model if {"outputs", "thresholds"} <= model.metadata_props.keys() else None


def _has_data_file_reference(path: Path, data_file_name: str) -> bool:
    """Return whether `path` is an earlier export whose weights are in `data_file_name`."""
    model = _read_exported_model(path)
    return model is not None and any(
        isinstance(value.const_value, ir.ExternalTensor)
        and str(value.const_value.location) == data_file_name
        for value in model.graph.initializers.values()
    )


def _convert_to_onnx(export_module: OnnxExportModule) -> Any:
    """Return an `ONNXProgram` with a dynamic batch size and the predictor's metadata."""
    predictor = export_module.predictor
    inputs = _generate_test_inputs(2, predictor.spec)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                export_module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["outputs", *["attention"] * predictor.spec.pools_visits],
                dynamic_shapes=({0: torch.export.Dim("n", min=1)},) * len(inputs),
                opset_version=ONNX_OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        backbone_names = dict.fromkeys(
            member.spec.snapshot.backbone for member in predictor.members
        )
        model_name = " and ".join(backbone_names)
        if predictor.spec.custom_task:
            model_name += f" with the task {predictor.spec.custom_task}"
        raise TrajdistError(f"PyTorch cannot export {model_name}: {reason}") from None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # node metadata holds stack traces with local file paths
    metadata = {
        "outputs": predictor.classes,
        "thresholds": predictor.calibration.thresholds,
        "label_name": predictor.label_name,
        "positive_class": predictor.positive_class,
        "depth_mapping": predictor.spec.depth_mapping,
        "preprocessing": predictor.spec.preprocessing.model_dump(exclude_defaults=True),
        "unit": predictor.spec.snapshot.unit,
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program


@torch.no_grad()
def _compute_parity_error(onnx_path: Path, export_module: OnnxExportModule) -> float:
    """Return the largest difference between the outputs of onnxruntime and PyTorch.

    The difference is relative to the largest output if that exceeds 1, and otherwise absolute.
    """
    session = onnxruntime.InferenceSession(onnx_path)
    errors = []
    for batch_size in PARITY_BATCH_SIZES:
        inputs = _generate_test_inputs(batch_size, export_module.predictor.spec)
        actual_outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        for actual, expected in zip(actual_outputs, export_module(*inputs.values()), strict=True):
            error = np.abs(actual - expected.numpy()).max()
            errors.append(error / max(expected.abs().max().item(), 1))
    return float(np.max(errors))


def _generate_test_inputs(image_count: int, spec: ModelSpec) -> dict[str, Tensor]:
    """Return deterministic noise for each input of the graph, by name. Images are smooth."""
    generator = torch.Generator().manual_seed(image_count)
    if spec.input_feature_width:
        return {"features": torch.randn(image_count, spec.input_feature_width, generator=generator)}
    noise = torch.rand(image_count, 3, 8, 8, generator=generator)
    images = 255 * functional.interpolate(noise, spec.stored_size, mode="bilinear")
    inputs = {"images": images.to(torch.uint8)}
    if spec.has_slice_positions:
        inputs["positions"] = torch.rand(image_count, generator=generator)
    return inputs
