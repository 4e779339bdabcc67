"""From a valid document to a plan: paths, bindings, conditions and schemas, compiled once."""
