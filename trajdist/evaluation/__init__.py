"""Scoring a trained model on a split of a cohort."""
