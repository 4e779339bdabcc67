"""Loops, of bodies and of documents: the window, failure policies, samples and shards."""
