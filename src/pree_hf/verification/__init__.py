"""Suspects, verdicts and the metric."""
