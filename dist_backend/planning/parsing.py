"""Settings that people type as text."""

import re
import unicodedata

from ..errors import InputError
from ..utils.limits import MAX_WORKERS

_SEPARATORS = "[ ,;\u3001]+"


def normalise(text: str) -> str:
    """`text` in lower case, without quotes, brackets, invisible characters or extra spaces."""
    plain = "".join(c for c in unicodedata.normalize("NFKC", str(text)) if unicodedata.category(c) != "Cf")
    return " ".join(re.sub("[\"'\u2018\u2019\u201c\u201d()\\[\\]]", " ", plain).lower().split())


def split_list(text: str) -> list[str]:
    return list(filter(None, re.split(_SEPARATORS, normalise(text))))


def parse_block_counts(text: str) -> tuple[int, ...]:
    items = split_list(text)
    if not all(re.fullmatch("[0-9]{1,4}", item) and int(item) for item in items):
        raise InputError(
            f"attn_layer_num_for_pp is {text!r:.80}. Write a number of blocks above 0 for each stage, such as 20,20, "
            "or leave it empty."
        )
    return tuple(map(int, items))


def parse_devices(text: str) -> str | tuple[int, ...]:
    """`"auto"`, `"cpu"`, or the GPU numbers, from any usual way of typing them."""
    plain = normalise(text)
    if plain in ("", "auto", "all"):
        return "auto"
    if plain == "cpu":
        return "cpu"

    def refuse(why: str) -> InputError:
        return InputError(f"devices is {text!r:.80}: {why}. Write auto, cpu, or GPU numbers such as 0,1 or 0-3.")

    plain = re.sub(r"(?:cuda|gpu) ?:? ?(?=[0-9])", " ", plain)
    plain = re.sub(" *[-\u2013\u2014\u2212] *", "-", plain)
    numbers: list[int] = []
    for item in split_list(plain):
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not match:
            raise refuse(f"{item!r:.30} is not a GPU number")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise refuse(f"the range {item} runs backwards")
        numbers += range(first, last + 1)
        if len(numbers) > MAX_WORKERS:
            raise refuse(f"that is more than the limit of {MAX_WORKERS} workers")
    if not numbers:
        raise refuse("it names no GPU")
    for number in numbers:
        if numbers.count(number) > 1:
            raise refuse(f"GPU {number} is listed twice")
    return tuple(numbers)
