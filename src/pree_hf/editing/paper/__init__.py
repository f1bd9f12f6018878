"""PREE as published: the dual-channel edit of the paper's Section 3.3, with AlphaEdit's settings."""
