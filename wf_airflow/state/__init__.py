"""What a worker and the server share: where a run is stored, and what is stored beside it."""
