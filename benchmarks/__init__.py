"""The measurements of `parallel-dit bench`. See docs/maintainers/benchmarks.md."""
