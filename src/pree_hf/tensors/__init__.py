"""Reading slices of a checkpoint's matrices, in any format, without loading a model or fetching it whole."""
