"""The transformers and VAEs that workers run."""
