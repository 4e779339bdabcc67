"""Each module does the work of `benchmarks.work` on one engine, and gives a `Measure`."""
