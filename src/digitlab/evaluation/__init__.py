"""Metrics, calibration, paired comparison, diagnostics and out-of-distribution detection."""
