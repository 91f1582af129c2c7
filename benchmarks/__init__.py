"""The measurements of `parallel-dit bench`. See docs/benchmarks.md."""
