"""General-purpose helpers for files, signals, parallelism, logging and progress."""
