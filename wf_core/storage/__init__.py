"""Stored runs: their format, the stores that hold them, and the writer that keeps them current."""
