"""Making key sets."""
