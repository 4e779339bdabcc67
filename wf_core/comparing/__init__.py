"""Compares the items of two stored runs. It needs no workflow, and reads only what people see."""
