"""Training on any hardware. `train` starts a run, `trainer` loops and `train_module` steps."""
