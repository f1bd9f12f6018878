"""The formats of key sets, manifests and claims, and their statistics. Imports no torch."""
