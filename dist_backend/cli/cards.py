"""GPUs as people name them."""

import re
from collections.abc import Sequence

from ..errors import InputError
from ..planning.hardware import GPUS, Card
from ..planning.parsing import normalise
from ..utils.limits import MAX_WORKERS

_CARD = re.compile(
    r"(?:(\d{1,2}) ?[x\u00d7] ?)?(.+?)(?: ?[:=] ?(\d{1,3}(?:\.\d+)?) ?(?:gi?b?)?|[ _-](\d{1,3}(?:\.\d+)?) ?gi?b?)?"
)


def gpu_name(text: str) -> str:
    """Also as people write it: "RTX PRO 6000", or "4090"."""
    name = re.sub(r"nvidia|geforce|[\s_-]", "", text.lower())
    return next((each for each in (name, f"rtx{name}") if each in GPUS), text)


def read_cards(words: Sequence[str]) -> list[Card]:
    """Such as `4090,3060:8`, or `"2x RTX 3090" "RTX 4060 Ti 16GB"`."""
    cards: list[Card] = []
    for text in filter(None, (each.strip() for word in words for each in re.split("[,;+]", normalise(word)))):
        count, name, *sizes = _CARD.fullmatch(text).groups()  # type: ignore[union-attr]
        if (name := gpu_name(name)) not in GPUS:
            raise InputError(
                f"--cards has {text!r:.40}, which is no known card. Give the one that is nearest in speed, with "
                f"your card's gigabytes, such as 3060:8. These are known: {', '.join(GPUS)}."
            )
        if not (size := float(next(filter(None, sizes), GPUS[name].gigabytes))):
            raise InputError(f"--cards gives {name} no memory. Write its gigabytes, such as {name}:12.")
        cards += [Card(name, size)] * int(count or 1)
    if not 0 < len(cards) <= MAX_WORKERS:
        raise InputError(f"--cards names {len(cards)} cards. Name from 1 to {MAX_WORKERS}, such as 4090,3060.")
    return cards
