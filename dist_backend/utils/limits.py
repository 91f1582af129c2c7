"""Bounds set above any real use. Past one, the answer is a refusal rather than a huge allocation."""

from ..errors import InputError

MAX_WORKERS = 64
# A CPU worker idles at about 800 MB, so a slip of the finger could otherwise exhaust the machine.
MAX_CPU_WORKERS = 16
# The safetensors format's own bound.
MAX_FILE_HEADER_BYTES = 100_000_000
MAX_MESSAGE_HEADER_BYTES = 16 * 2**20
MAX_MESSAGE_BYTES = 4 * 2**30
# Per batch row. A minute of 1080p Wan video is 2 million.
MAX_TOKENS = 4_000_000
# ComfyUI's own bound.
MAX_STEPS = 10_000
MAX_PATCHES = 1024
# Counted with every subgraph expanded.
MAX_WORKFLOW_NODES = 10_000


def require_few_tokens(count: int) -> None:
    if count > MAX_TOKENS:
        raise InputError(
            f"This size makes {count:,} tokens, and the limit is {MAX_TOKENS:,}. Lower the resolution or the length."
        )
