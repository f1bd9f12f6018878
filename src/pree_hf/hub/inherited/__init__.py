"""What a saved model takes over from its source: card, licence, tokenizer files and unloaded tensors."""
