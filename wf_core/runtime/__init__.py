"""The drivers, which make the machine's calls, and the functions that run a workflow."""
