"""Writing a fingerprinted model as a folder."""
