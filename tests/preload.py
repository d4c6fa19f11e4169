"""The modules that the fork server of `forking.py` imports."""

import atexit
import gc
import logging
import os
from importlib import import_module

# Libraries read these variables when they are imported.
IMPORT_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
MODULE_NAMES = [
    "accelerate.commands.accelerate_cli",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it, and so Inductor, at start-up
    "matplotlib.figure",
    "scipy.optimize",
    "torch.distributed.launcher",
    "trajdist.cli",
    "trajdist.ingest.index_shards",
    "trajdist.ingest.pack",
    "trajdist.training.train",
]

os.environ.update(IMPORT_ENVIRONMENT)
logging.getLogger("DeepSpeed").disabled = True  # as trajdist does before it imports DeepSpeed
gc.disable()
for module_name in MODULE_NAMES:
    import_module(module_name)
gc.freeze()
atexit.register(gc.unfreeze)  # otherwise Triton reports its own objects as leaks
gc.enable()
