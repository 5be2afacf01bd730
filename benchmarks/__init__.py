"""Speed and batch quality, measured beside other loaders. Run with tools/benchmark; see docs/benchmarks.md."""
