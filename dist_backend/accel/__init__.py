"""Doing less, or doing it faster, on one worker: caches, fast attention, compiling and CUDA graphs."""
