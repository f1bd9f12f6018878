"""Formats that store a matrix as several tensors: its codes, and what turns those into weights."""
