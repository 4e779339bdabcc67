"""Handlers: how a function is marked as one, and what it can return."""
