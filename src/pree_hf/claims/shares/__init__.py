"""Claims that reveal one share of a mark. They are made and checked without running a model."""
