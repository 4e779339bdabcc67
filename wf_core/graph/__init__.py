"""Runs the steps of a document. Each step is a generator that yields the machine's effects."""
