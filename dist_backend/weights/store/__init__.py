"""Where a worker keeps its weights: whole, sharded or in the file, and bringing them to the layers in time."""
