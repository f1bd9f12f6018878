"""Suspects behind an OpenAI-compatible API."""
