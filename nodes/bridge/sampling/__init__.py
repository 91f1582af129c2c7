"""The sampler nodes' work: variations side by side, and the lossy methods."""
