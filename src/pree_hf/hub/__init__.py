"""Saving, publishing and inspecting fingerprinted models."""
