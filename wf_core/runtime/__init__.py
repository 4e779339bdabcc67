"""Runs a workflow: the session, the two drivers that make its calls, and the Python API."""
