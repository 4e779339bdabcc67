"""One call of a handler, for bodies and documents alike.

`call.py` takes a call from its records to its result, and `dispatcher.py` hands it to a driver.
"""
