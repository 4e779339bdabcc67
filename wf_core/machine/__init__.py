"""Decides what happens next in a run. It has no I/O, clock, thread or event loop.

It knows neither bodies nor documents. Start with `scheduler.py`, which has the rules.
"""
