"""The checks for unusable GPUs, against a mocked `torch.cuda`."""

from itertools import product
from unittest.mock import Mock

import pytest
import torch

from tests.support import SMOKE_CONFIG_PATH, invoke_cli
from trajdist.distributed import devices
from trajdist.distributed.devices import has_compatible_kernels, should_use_gpu
from trajdist.errors import TrajdistError

NO_DRIVER = "Found no NVIDIA driver on your system"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version {}). Please update it."
SLURM_VARIABLES = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_STEP_ID")


@pytest.fixture
def unavailable_cuda(monkeypatch):
    """A CUDA 13.2 build with no driver, in a process that has not requested the CPU."""
    for name in (*SLURM_VARIABLES, "ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch, "__version__", "2.16.0+cu132")
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(NO_DRIVER)))


@pytest.fixture
def install_gpus(unavailable_cuda, monkeypatch):
    def mock_gpus(*capabilities, architectures=devices.CUDA_13_ARCHITECTURES):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Mock GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))

    return mock_gpus


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_GPUS_ON_NODE": "1"},
        {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "0"},
        {"SLURM_JOB_GPUS": "0"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "0,1"},
    ],
)
def test_unusable_slurm_gpus_are_an_error(unavailable_cuda, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TrajdistError, match=f"Slurm allocated GPUs.*{NO_DRIVER}.*USE_CPU=true"):
        should_use_gpu()


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_GPUS_ON_NODE": "0"},
        {"SLURM_STEP_ID": "0", "SLURM_JOB_GPUS": "0"},
        {"SLURM_GPUS_ON_NODE": "1", "ACCELERATE_USE_CPU": "true"},
        {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": ""},
        {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "-1"},
    ],
)
def test_cpu_is_used_without_an_allocation_or_on_request(
    unavailable_cuda, monkeypatch, environment
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert should_use_gpu() is False


@pytest.mark.parametrize(
    ("driver_version", "expected"),
    [
        (11080, r"only CUDA 11\.8\. Upgrade to NVIDIA driver 525"),
        (12040, r"built for CUDA 13\.2.*only CUDA 12\.4\. Install torch==2\.16\.0\+cu126 "),
        (12080, r"2\.16\.0\+cu126 .*10\.0 or later, install torch==2\.11\.0\+cu128"),
        (13000, r"only CUDA 13\.0\..*torch==2\.16\.0\+cu130 "),
    ],
)
def test_old_driver_error_names_the_wheel(unavailable_cuda, monkeypatch, driver_version, expected):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    torch.cuda.init.side_effect = RuntimeError(OLD_DRIVER.format(driver_version))
    with pytest.raises(TrajdistError, match=expected):
        should_use_gpu()


def test_cpu_only_build_error_names_the_wheel(unavailable_cuda, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(TrajdistError, match=r"without CUDA\. Install torch==2\.16\.0\+cu126 "):
        should_use_gpu()


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), devices.CUDA_13_ARCHITECTURES, r"7\.0.*Install torch==2\.16\.0\+cu126 "),
        ((12, 0), devices.CUDA_12_ARCHITECTURES, r"2\.16\.0\+cu130 .*driver 580"),
        ((3, 7), devices.CUDA_13_ARCHITECTURES, r"TORCH_CUDA_ARCH_LIST=3\.7"),
    ],
)
def test_gpu_without_kernels_is_an_error_unless_the_cpu_is_requested(
    install_gpus, monkeypatch, capability, architectures, expected
):
    install_gpus(capability, architectures=architectures)
    with pytest.raises(TrajdistError, match=rf"GPU 0 \(Mock GPU\).*{expected}"):
        should_use_gpu()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert should_use_gpu() is False


def test_only_the_gpu_of_this_rank_is_checked(install_gpus, monkeypatch):
    install_gpus((8, 9), (6, 1))
    assert should_use_gpu() is True
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(TrajdistError, match="GPU 1"):
        should_use_gpu()


def test_rocm_targets_are_not_checked(install_gpus, monkeypatch):
    install_gpus((9, 4), architectures=["gfx90a", "gfx942"])
    monkeypatch.setattr(torch.version, "cuda", None)
    assert should_use_gpu() is True


@pytest.mark.parametrize(
    ("architecture", "capability", "expected"),
    [
        ("sm_86", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_90", (10, 0), False),
        ("compute_90", (12, 0), True),
        ("compute_90", (8, 9), False),
        ("sm_100a", (10, 0), True),
        ("sm_100a", (10, 3), False),
        ("compute_90a", (10, 0), False),
        ("compute_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_binary_and_ptx_compatibility(architecture, capability, expected):
    assert has_compatible_kernels([architecture], capability) is expected


@pytest.mark.skipif(
    not hasattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC") or torch.__version__ < "2.16",
    reason="needs the tables of torch 2.16",
)
def test_compatibility_and_wheels_match_the_tables_in_torch():
    discrete_gpus = (50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121)
    for code, device in product(discrete_gpus, repeat=2):
        expected = device in torch.cuda.DEVICE_REQUIREMENT[code]
        assert has_compatible_kernels([f"sm_{code}"], divmod(device, 10)) is expected
    wheels = {
        "12.6": devices.CUDA_12_ARCHITECTURES,
        "13.0": devices.CUDA_13_ARCHITECTURES,
    }
    for version, architectures in wheels.items():
        codes = torch.cuda.PYTORCH_RELEASES_CODE_CC[version]["x86_64"]
        assert set(architectures) == {f"sm_{code}" for code in codes}


def test_only_commands_that_use_a_gpu_are_rejected(
    finished_run, cohort, manifest, unavailable_cuda, monkeypatch, tmp_path
):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    settings = [SMOKE_CONFIG_PATH, f"data.path={cohort.location}", f"out={tmp_path / 'run'}"]
    for arguments in [
        ["train", *settings],
        ["pretrain", *settings],
        ["study", *settings],
        ["evaluate", finished_run],
        ["predict", finished_run, next(manifest.parent.rglob("*.png"))],
    ]:
        with pytest.raises(TrajdistError, match="Slurm allocated GPUs"):
            invoke_cli(*arguments)
    assert not (tmp_path / "run").exists()
    assert "patients" in invoke_cli(
        "inspect", cohort.location, "--contact-sheet", tmp_path / "sheet.png"
    )
