"""The files of a run: weights, checkpoints and data provenance."""
