"""Checks that this build of torch can run on the GPUs that the process was given."""

import os
import re
from collections.abc import Iterable

import torch

from trajdist.errors import TrajdistError

type ComputeCapability = tuple[int, int]  # major and minor compute capability

# The x86-64 wheels, from `torch.cuda.PYTORCH_RELEASES_CODE_CC` in torch 2.16.
CUDA_12_ARCHITECTURES = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")
CUDA_13_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
CUDA_12_DRIVER_REQUIREMENT = "NVIDIA driver 525 or later"
CUDA_13_DRIVER_REQUIREMENT = "NVIDIA driver 580 or later"
CPU_HINT = (
    "To run on the CPU instead, set ACCELERATE_USE_CPU=true, or pass --cpu to a single-process "
    "`accelerate launch`."
)


def check_no_slurm_gpus() -> None:
    """Prevent a fallback to the CPU in a GPU allocation. Call it when CUDA is unavailable.

    Raises:
        TrajdistError: Slurm allocated GPUs, and `CUDA_VISIBLE_DEVICES` does not hide them all.
    """
    allocation = _find_slurm_allocation()
    if allocation and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        raise TrajdistError(
            f"Slurm allocated GPUs ({allocation}), but torch {torch.__version__} cannot use them. "
            f"{_diagnose_unavailable_cuda()} {CPU_HINT}"
        )


def check_device_kernels(device_index: int) -> None:
    """Raise `TrajdistError` if this build of torch has no kernels for GPU `device_index`."""
    architectures = torch.cuda.get_arch_list()
    if torch.version.cuda is None or not architectures:  # ROCm names its targets differently
        return
    major, minor = capability = torch.cuda.get_device_capability(device_index)
    if has_compatible_kernels(architectures, capability):
        return
    if has_compatible_kernels(CUDA_12_ARCHITECTURES, capability):
        remedy = f"Install {_describe_wheel('cu126')}."
    elif has_compatible_kernels(CUDA_13_ARCHITECTURES, capability):
        remedy = f"Install {_describe_wheel('cu130')}, which needs {CUDA_13_DRIVER_REQUIREMENT}."
    else:
        remedy = (
            "Neither the cu126 nor the cu130 wheel supports it. Use another GPU, or a torch built "
            f"with TORCH_CUDA_ARCH_LIST={major}.{minor}."
        )
    raise TrajdistError(
        f"GPU {device_index} ({torch.cuda.get_device_name(device_index)}) has compute capability "
        f"{major}.{minor}, but torch {torch.__version__} has kernels only for "
        f"{', '.join(architectures)}. {remedy} {CPU_HINT}"
    )


def has_compatible_kernels(architectures: Iterable[str], capability: ComputeCapability) -> bool:
    """Return whether code for any of `architectures` runs on a GPU with `capability`.

    A binary (`sm_80`) runs on the same major version with an equal or higher minor version. PTX
    (`compute_80`) is compiled by the driver for any equal or higher capability. The suffix `a`
    restricts either to the exact capability, and `f` restricts PTX to the major version.
    """
    for architecture in architectures:
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
        if not match:
            return True  # an unknown naming scheme is no evidence against the GPU
        target = (int(match[2]), int(match[3]))
        if match[4] == "a":
            is_compatible = capability == target
        elif match[1] == "sm" or match[4] == "f":
            is_compatible = capability[0] == target[0] and capability >= target
        else:
            is_compatible = capability >= target
        if is_compatible:
            return True
    return False


def _find_slurm_allocation() -> str | None:
    """Return the `NAME=value` that shows GPUs allocated to this process on this node, if any."""
    if count := os.environ.get("SLURM_GPUS_ON_NODE"):
        return None if count == "0" else f"SLURM_GPUS_ON_NODE={count}"
    # Slurm before 21.08 exports only GPU IDs. A step inherits the job's, even if it has no GPU.
    name = "SLURM_STEP_GPUS" if "SLURM_STEP_ID" in os.environ else "SLURM_JOB_GPUS"
    return f"{name}={os.environ[name]}" if os.environ.get(name) else None


def _diagnose_unavailable_cuda() -> str:
    """Return the reason why torch cannot use CUDA, and the remedy."""
    wheels = (
        f"{_describe_wheel('cu126')} for {CUDA_12_DRIVER_REQUIREMENT} and compute capability 5.0 "
        f"to 9.0, or the cu130 build for {CUDA_13_DRIVER_REQUIREMENT} and compute capability 7.5 "
        "or later"
    )
    if torch.version.cuda is None and torch.version.hip is None:
        return f"It was built without CUDA. Install {wheels}."
    try:
        torch.cuda.init()  # unlike `is_available`, it raises the driver's error
        cause = "no device is visible"
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().rstrip(".")
    if match := re.search(r"driver on your system is too old \(found version (\d+)\)", cause):
        return _diagnose_old_driver(int(match[1]))
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "unset")
    return (
        f"CUDA failed to initialize: {cause}. Check that nvidia-smi lists the GPUs inside the job "
        f"and inside any container (CUDA_VISIBLE_DEVICES is {visible_devices}). If it does, "
        f"install {wheels}."
    )


def _diagnose_old_driver(driver_version: int) -> str:
    """Return the cause and the remedy for a driver that is older than this build of torch.

    Args:
        driver_version: The newest CUDA version that the driver supports, such as 12040 for 12.4.
    """
    major, minor = driver_version // 1000, driver_version % 1000 // 10
    cause = (
        f"It was built for CUDA {torch.version.cuda}, but the NVIDIA driver supports only CUDA "
        f"{major}.{minor}."
    )
    if major < 12:
        wheel = _describe_wheel("cu126")
        return f"{cause} Upgrade to {CUDA_12_DRIVER_REQUIREMENT}, and install {wheel}."
    if major > 12:
        return f"{cause} Upgrade the driver, or install {_describe_wheel('cu130')}."
    remedy = f"Install {_describe_wheel('cu126')}, or upgrade to {CUDA_13_DRIVER_REQUIREMENT}."
    if minor >= 8:  # the first drivers for Blackwell GPUs, which cu126 has no kernels for
        remedy += " For compute capability 10.0 or later, install torch==2.11.0+cu128 instead."
    return f"{cause} {remedy}"


def _describe_wheel(cuda_tag: str) -> str:
    """Return the phrase that names this torch version's wheel for `cuda_tag`, such as "cu126"."""
    version = torch.__version__.partition("+")[0]
    return f"torch=={version}+{cuda_tag} and its torchvision from PyTorch's {cuda_tag} index"


def get_local_rank() -> int:
    """Return this process's rank on its node, which is 0 without a launcher."""
    return int(os.environ.get("LOCAL_RANK", 0))


def is_env_flag_set(variable_name: str) -> bool:
    """Return whether the environment variable is `true` or `1`, ignoring case."""
    return os.environ.get(variable_name, "").lower() in ("true", "1")


def should_use_gpu() -> bool:
    """Return whether this process computes on a GPU.

    Raises:
        TrajdistError: The CPU was not requested, and either Slurm allocated GPUs that torch cannot
            use or this build of torch has no kernels for this rank's GPU.
    """
    if is_env_flag_set("ACCELERATE_USE_CPU"):
        return False
    if not torch.cuda.is_available():
        check_no_slurm_gpus()
        return False
    # Accelerate selects the same device. Others, such as an old display adapter, are irrelevant.
    check_device_kernels(get_local_rank() % torch.cuda.device_count())
    return True


def has_native_bf16(is_on_gpu: bool) -> bool:
    """Return whether the GPU, or otherwise the CPU, computes in bf16 without emulation."""
    if is_on_gpu:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()
