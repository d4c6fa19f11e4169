"""TF32 flags, when the caller has set them through either of PyTorch's interfaces."""

import numpy as np
import pytest
import torch

import trajdist
from trajdist.distributed.tf32 import preserve_tf32_flags, set_tf32


def get_precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision


@pytest.fixture
def global_tf32():
    """Enable TF32 everywhere, as a user's script might."""
    original_precision = torch.backends.fp32_precision
    with preserve_tf32_flags():
        torch.backends.fp32_precision = "tf32"
        yield
        torch.backends.fp32_precision = original_precision


@pytest.mark.usefixtures("global_tf32")
def test_disabling_tf32_overrides_the_global_setting():
    set_tf32(False)
    assert get_precisions() == ("ieee", "ieee")
    # Reading a legacy flag raises if the two interfaces disagree.
    assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)


def test_prediction_disables_tf32_and_restores_the_callers_setting(finished_run, global_tf32):
    predictor, precisions = trajdist.load(finished_run), []
    backbone = predictor.snapshot_branch.backbone
    backbone.register_forward_pre_hook(lambda *_: precisions.append(get_precisions()))
    predictor(np.zeros((32, 32), np.uint8))
    assert precisions == [("ieee", "ieee")]
    assert get_precisions() == ("tf32", "tf32")
