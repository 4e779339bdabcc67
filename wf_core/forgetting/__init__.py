"""Takes the items with some keys out of stored runs, and out of the cache. It needs no workflow.

1. `frames.py` finds the items in the trace, and `parts.py` in the sources and their results.
2. `plan.py` gathers what they hold, and what of that no other item has. It changes nothing.
3. `carrying_out.py` removes their entries from the cache, and has each run written anew.

All that is recorded inside a forgotten item goes, and all inside any other item stays as it is.
`values.py` has the rules for what lies outside the items.
"""
