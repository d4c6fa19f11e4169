"""Sets of training runs: studies of the effect of histories, sweeps over a grid, and the demo."""
