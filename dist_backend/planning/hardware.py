"""Hardware rates assumed for simulation. None was measured, or fitted to the figures that it is checked against."""

from dataclasses import dataclass
from typing import NamedTuple


class Gpu(NamedTuple):
    # The makers' peaks: dense bf16 operations a second, and bytes a second of memory.
    operations: float
    bandwidth: float
    # What it is usually sold with.
    gigabytes: float


class Card(NamedTuple):
    # One of `GPUS`.
    name: str
    gigabytes: float


GPUS = {
    "h100": Gpu(989e12, 3350e9, 80),
    "h20": Gpu(148e12, 4000e9, 96),
    "l20": Gpu(119e12, 864e9, 48),
    "rtx2000ada": Gpu(48e12, 224e9, 16),
    "rtx3060": Gpu(25e12, 360e9, 12),
    "rtx3070": Gpu(41e12, 448e9, 8),
    "rtx3080": Gpu(60e12, 760e9, 10),
    "rtx3090": Gpu(71e12, 936e9, 24),
    "rtx4060": Gpu(30e12, 272e9, 8),
    "rtx4060ti": Gpu(44e12, 288e9, 16),
    "rtx4070": Gpu(58e12, 504e9, 12),
    "rtx4070ti": Gpu(80e12, 504e9, 12),
    "rtx4080": Gpu(97e12, 717e9, 16),
    "rtx4090": Gpu(165e12, 1008e9, 24),
    "rtx5060ti": Gpu(47e12, 448e9, 16),
    "rtx5070": Gpu(62e12, 672e9, 12),
    "rtx5070ti": Gpu(88e12, 896e9, 16),
    "rtx5080": Gpu(113e12, 960e9, 16),
    "rtx5090": Gpu(210e12, 1792e9, 32),
    "rtxpro6000": Gpu(504e12, 1792e9, 96),
}
WITH_NVLINK = ("h100", "h20")
# The shares of those that matrix products, attention and passes over memory reach, and the seconds of a torch call.
PRODUCT, ATTENTION, MEMORY, CALL = 0.65, 0.5, 0.7, 6e-6
# In a desktop: bytes a second from RAM to a card on PCIe 4 with eight lanes, and what its driver and context take.
HOST_LINK, CONTEXT_BYTES = 12e9, 600e6


@dataclass(frozen=True)
class Fabric:
    description: str
    # GPUs in a machine.
    machine: int
    # Bytes a second out of each while all send, and while only two do, and the seconds of an empty exchange.
    link: float
    pair_link: float
    latency: float
    # Bytes a second out of a whole machine, and the seconds of an empty exchange between two.
    network: float
    network_latency: float


FABRICS = {
    "nvlink": Fabric("8 GPUs a machine on NVLink, with 400 Gbit/s for each", 8, 250e9, 250e9, 20e-6, 8 * 40e9, 40e-6),
    "pcie": Fabric("8 GPUs a machine on PCIe 4, and 100 Gbit/s Ethernet", 8, 6e9, 18e9, 30e-6, 10e9, 100e-6),
    "ethernet": Fabric("2 GPUs a machine on PCIe 4, and 10 Gbit/s Ethernet", 2, 18e9, 18e9, 30e-6, 1e9, 200e-6),
}
