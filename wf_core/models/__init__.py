"""The workflow document, as Pydantic models."""
