"""An import path of 0.1.0. The code is in `models.families`."""

from .models.families import all_families, detect, in_original_layout

__all__ = ["all_families", "detect", "in_original_layout"]
