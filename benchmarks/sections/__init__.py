"""One module for each section of `parallel-dit bench`."""
