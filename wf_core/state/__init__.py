"""A workflow's state: what its schema says about each field, and how writes are combined."""
