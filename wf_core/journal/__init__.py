"""What a run records: the journal, which a resume reads, and the trace, which people read."""
