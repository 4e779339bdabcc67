"""The operator, and the task group that shards it."""
