"""Decides what happens next. It has no I/O, clock, thread or event loop: a driver feeds it."""
