"""`parallel-dit report`: everything that only a machine with a GPU can check, in one run of under ten minutes."""
