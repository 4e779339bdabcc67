"""Runs bodies: workflows, and the items of their loops, that are written as `async def`.

A body is one more kind of frame. Its code runs in an asyncio task, while its frame waits. Each
call, question, wait and loop that it awaits is a short child frame, an `Await`.

- `api.py` has what users call, and `body.py` what all awaits share.
- `calls.py`, `questions.py` and `loops/` each carry out one kind of await.
- `running.py` starts a body, turns its end into its frame's result, and resets a failure.
- `ordering.py` makes a replay of several tasks go as the first run did.
- `activity.py` finds out whether a body can still move, and `host.py` whether any can.
"""
