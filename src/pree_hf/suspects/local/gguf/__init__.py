"""GGUF models as suspects: run by llama.cpp where its binding is installed, and else by transformers."""
