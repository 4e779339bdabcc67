"""What a workflow task does on its worker. The operator, the sensor and the shards share it."""
