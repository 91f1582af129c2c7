"""Nodes that change a model in each of the ways that other packs do. They are for Wan, unless they say Flux."""

from . import caches as caches
from . import drawn as drawn
from . import gpu as gpu
from . import kernels as kernels
from . import modules as modules
from . import objects as objects
from . import options as options
from . import state as state
from . import surroundings as surroundings
from . import temporary as temporary
from . import unsendable as unsendable
from . import weights as weights
