"""Convert image files to the pixels that a cohort stores, for both `pack` and `predict`."""
