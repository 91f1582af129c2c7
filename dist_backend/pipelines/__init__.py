"""diffusers' own pipelines, with their transformers and VAEs on the pool."""

from .parallel import ParallelPipeline, parallelise

__all__ = ["ParallelPipeline", "parallelise"]
