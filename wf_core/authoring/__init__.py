"""Ways to write a workflow and its handlers: `@node`, `@workflow`, and JSON or YAML files."""
