"""Workflows that are written as documents: JSON or YAML, or the models of `wf_core.models`.

`validation.py` finds a document's faults, `compiler.py` makes its plan, and `steps.py` runs that.
"""
