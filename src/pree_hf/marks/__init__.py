"""The mark in the weights: its signs, and testing matrices for them. Imports no torch."""
