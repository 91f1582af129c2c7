"""Hiding from diffusers the libraries that it would import if it found them.

Its models need none of them, they add seconds to its start, and an old one that some other node pack installed
can make diffusers fail to import.
"""

import sys

_HIDDEN = ("peft", "scipy", "transformers")


def hide_optional_libraries() -> None:
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]


def show_optional_libraries() -> None:
    """For ComfyUI and spandrel, which may need them."""
    for name in _HIDDEN:
        if name in sys.modules and sys.modules[name] is None:
            del sys.modules[name]
