"""Extra links on a task instance."""
