"""Ranks, devices, collectives and the data-parallel strategies."""
