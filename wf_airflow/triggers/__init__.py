"""What wakes a deferred workflow task."""
