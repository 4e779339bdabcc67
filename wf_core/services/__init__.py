"""Understands what real services and their clients say. It imports none of those clients.

- `responses.py` finds the status, the headers and the body in a client's exception.
- `errors.py` says what the exception means for its call.
- `recorded.py` has what a recorded exception keeps of its response.
- `replies.py` says what a model's reply has cost.
"""
