"""The stored cohort: its format, index, storage and summaries."""
