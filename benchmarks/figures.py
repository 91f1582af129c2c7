"""One measured number, with its target if it has one."""

from typing import Any

from torch import Tensor

from .turns import interval, ratio

Figure = dict[str, Any]


def figure(
    name: str, value: float, at_most: float | None = None, detail: str = "", at_least: float | None = None
) -> Figure:
    return {"name": name, "value": value, "at_most": at_most, "at_least": at_least, "detail": detail}


def timed(
    name: str, above: list[float], below: list[float], at_most: float | None = None, at_least: float | None = None
) -> Figure:
    spans = (f"{min(times):.2f}-{max(times):.2f} s" for times in (above, below))
    detail, ends = " against ".join(spans), interval(above, below)
    detail = f"{ends[0]:.2f} to {ends[1]:.2f}; {detail}" if ends else detail
    return figure(name, ratio(above, below), at_most, detail, at_least) | {"interval": ends}


def difference(output: Tensor, reference: Tensor) -> float:
    """The largest error, as a share of the reference's largest value."""
    return float((output.float() - reference.float()).abs().max() / reference.abs().max())


def psnr(name: str, pictures: Tensor, exact: Tensor) -> Figure:
    each = -10 * (pictures - exact).square().flatten(1).mean(1).clamp(min=1e-12).log10()
    return figure(f"{name}: PSNR in dB", float(each.mean()), detail=f"worst of {len(each)} pictures {each.min():.1f}")


def sized(name: str, above: float, below: float, at_most: float | None = None) -> Figure:
    return figure(name, above / max(below, 1), at_most, f"{above / 1e6:,.0f} MB against {below / 1e6:,.0f} MB")
