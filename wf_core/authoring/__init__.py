"""Ways to write a workflow and its handlers: `@node`, the builder, and JSON or YAML files."""
