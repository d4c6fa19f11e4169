"""Parsing a table into patients, times, labels and model inputs."""
