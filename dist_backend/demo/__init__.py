"""A small trained model, for `parallel-dit demo`."""
