"""Suspects whose weights are at hand: a model in memory, a folder or a repo."""
