"""The sensor that carries on a run which stopped at a question."""
