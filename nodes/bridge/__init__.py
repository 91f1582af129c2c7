"""Joins ComfyUI to the pool: a MODEL with no weights, whose forward runs on the workers."""
