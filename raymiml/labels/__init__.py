"""Label noise, calibration and decision thresholds."""
