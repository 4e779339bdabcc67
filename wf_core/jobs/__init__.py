"""Jobs: many requests that a service takes at once, and answers hours later.

How it works
------------

1. **A call joins a job that is filling** (`calls.py`, `filling.py`). A `Sent` record says where.
   Its item then waits, and an item of a source leaves memory.
2. **The job is submitted** when it is full, or when nothing else can move (`client.py`). Its intent
   is stored first. A `Sent` record whose job has no intent means nothing.
3. **The job is polled**, once for all its items (`polls.py`). If it is not known whether a submit
   has gone through, the job is looked for by its tag, or else a person is asked.
4. **Its results are stored**, in blobs, in the same commit as their cost and the job's end.
5. **The run is replayed**, in a new session. Each call then takes its result from those blobs, and
   records and caches it as any call does. One that has no result joins a new job.

So nothing in a session ends a call's wait. That lets a platform poll with no session at all, and
open one only when there is news (`outside.py`).

`openai.py` speaks OpenAI's protocol, and `ai/batches.py` has the jobs of agents.
"""
