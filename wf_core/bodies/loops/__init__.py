"""A body's loops.

`foreach.py` chooses the kind of loop, `base.py` has what all kinds share, and `lists.py` the loop
over a list. `stored.py` says how a loop over a source works, and names the other files.
"""
