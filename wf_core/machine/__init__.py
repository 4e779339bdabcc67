"""Decides what happens next in a run. It has no I/O, clock, thread or event loop.

Start with `scheduler.py`, which explains how the parts work together.
"""
