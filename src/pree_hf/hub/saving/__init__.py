"""Writing a fingerprinted model as a folder, with what it inherits from its source."""
