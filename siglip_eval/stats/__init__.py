"""Metrics, confidence intervals and calibration as pure array code, without I/O or models."""
