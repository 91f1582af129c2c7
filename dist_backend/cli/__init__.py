"""The `parallel-dit` command."""
