"""Calibration, the solver and the editor."""
