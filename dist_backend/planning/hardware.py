"""Hardware rates assumed for simulation. None was measured, or fitted to the figures that it is checked against."""

from dataclasses import dataclass

# Peak dense bf16 operations a second, and bytes a second of memory.
GPUS = {
    "h100": (989e12, 3350e9),
    "h20": (148e12, 4000e9),
    "l20": (119e12, 864e9),
    "rtx4090": (165e12, 1008e9),
    "rtx2000ada": (48e12, 224e9),
    "rtx3090": (71e12, 936e9),
    "rtx5090": (210e12, 1792e9),
    "rtxpro6000": (504e12, 1792e9),
}
WITH_NVLINK = ("h100", "h20")
# The shares of those that matrix products, attention and passes over memory reach, and the seconds of a torch call.
PRODUCT, ATTENTION, MEMORY, CALL = 0.65, 0.5, 0.7, 6e-6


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
