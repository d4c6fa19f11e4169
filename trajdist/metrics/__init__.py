"""Metrics, calibration and result tables, computed from predictions and never from models."""
