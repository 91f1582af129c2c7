"""What the workers are doing while the sampler's own progress bar stands still."""

from collections.abc import Sequence
from dataclasses import dataclass

from .diagnosis import Vitals


@dataclass(frozen=True)
class Phase:
    # "starting", "loading", "measuring" or "compiling".
    kind: str
    text: str
    # From 0 to 1, where it is known.
    share: float | None = None


def phase_of(is_starting: bool, loading: str | None, vitals: Sequence[Vitals]) -> Phase | None:
    """`loading` is the name of the model that is being loaded, if one is."""
    if is_starting:
        last = min(vitals, key=lambda each: each.place == "idle")
        return Phase(
            "starting",
            f"Starting {len(vitals)} worker(s)" + f": {last.place}" * (last.place not in ("starting", "idle")),
        )
    if loading:
        shares = [each.share for each in vitals if each.share is not None]
        return Phase("loading", f"Loading {loading}", round(min(shares), 2) if shares else None)
    if any(each.place.startswith("compiling") for each in vitals):
        return Phase("compiling", "Compiling the model's blocks. Later runs reuse the result.")
    if any(each.place.startswith("measuring") for each in vitals):
        return Phase("measuring", "Measuring the workers and their links")
    return None
