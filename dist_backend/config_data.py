"""An import path of 0.1.0. The code is in `planning.config_json`."""

from .planning.config_json import default_config, from_inputs, from_json, to_json

__all__ = ["default_config", "from_inputs", "from_json", "to_json"]
