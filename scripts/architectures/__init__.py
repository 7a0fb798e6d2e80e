"""Derives the table of architectures from transformers and the servers. See __main__.py."""
