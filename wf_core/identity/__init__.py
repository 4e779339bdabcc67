"""What a call is known by besides its arguments: what its callable carries, and its code.

Looking into users' code can never be complete. So what is found here only ever tells two calls
apart. It turns a reuse into a new call or a stop, and is never the reason for a reuse.

- `code.py` reads one function: which names it reads, and which it changes.
- `reach.py` follows those names to their values, and into the user's helpers.
- `forms.py` turns one value into plain data, and `libraries.py` one object of a library.
  `agents.py` does that for an agent of pydantic-ai.
- `carried.py` says which of the values count within a run, and which for the cache.
  `findings.py` has what that gives.

`wf_core/old_formats.py` has the earlier rules, for runs and cache entries stored under them.
"""
