"""Runs bodies: workflows, and the items of their loops, that are written as `async def`.

A body is one more kind of frame. Its code runs in an asyncio task, while its frame waits. Each
call, question, wait and loop that it awaits is a short child frame, which yields the same effects
as a document's step. So the window, the budget, the trace and the stores exist once.

- `api.py` has what users call, and `body.py` what all awaits share.
- `calls.py`, `questions.py`, `waits.py` and `loops.py` each carry out one kind of await.
- `stored_loop.py` says how a loop over a source works.
- `ordering.py` keeps the replay of several tasks in order, and `retrying.py` resets a failure.
- `running.py` starts a body, and turns its end into its frame's result.
- `activity.py` finds out whether a body can still move, and `host.py` whether any can.
"""
