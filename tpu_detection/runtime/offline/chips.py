"""The TPU generations that the compiler can target, and their published figures."""

import math
import re
from dataclasses import dataclass

from tpu_detection.errors import InputError


@dataclass(frozen=True)
class Chip:
    name: str
    smallest_slice: tuple[int, ...]
    cores_in_name: int
    """A v4-8 counts cores and has four chips, while a v5e-8 has eight."""
    peak_flops: float
    """The peak, in bf16 operations per second."""
    flops_per_cycle: int
    hbm_gib: float
    bytes_per_second: float
    most_chips: int

    @property
    def hertz(self) -> float:
        return self.peak_flops / self.flops_per_cycle

    @property
    def bytes_per_cycle(self) -> float:
        return self.bytes_per_second / self.hertz

    @property
    def sizes(self) -> list[int]:
        """Return the chips that a slice may have: 1, a power of two from 4, or for 3D slices any multiple of 64."""
        cubes = range(64, self.most_chips + 1, 64) if len(self.smallest_slice) == 3 else ()
        return sorted({1, *(2**power for power in range(2, self.most_chips.bit_length())), *cubes})

    def slice_name(self, chips: int) -> str:
        return f"{self.name}-{chips * self.cores_in_name}"

    def slice_names(self) -> str:
        """List the slices in a line. Those of 3D chips are too many to name."""
        if len(self.smallest_slice) == 2:
            return ", ".join(map(self.slice_name, self.sizes))
        small = ", ".join(self.slice_name(chips) for chips in self.sizes if 1 < chips <= 64)
        return f"{small}, and its multiples up to {self.slice_name(self.most_chips)}"

    def topology(self, chips: int) -> str:
        """Return the compiler's name for a slice of at least that many chips, such as v5e:2x4."""
        sides = list(self.smallest_slice)
        while math.prod(sides) < chips:
            shortest, *others = sorted(sides)
            sides = sorted([2 * shortest, *others])
        return f"{self.name}:{'x'.join(map(str, sides))}"


_MXU = 2 * 128 * 128
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", (2, 2, 1), 2, 275e12, 8 * _MXU, 32, 1200e9, 4096),
        Chip("v5e", (2, 2), 1, 197e12, 4 * _MXU, 16, 819e9, 256),
        Chip("v5p", (2, 2, 1), 2, 459e12, 8 * _MXU, 95, 2765e9, 6144),
        Chip("v6e", (2, 2), 1, 918e12, 16 * _MXU, 32, 1638e9, 256),
    )
}


def parse_slice(name: str) -> tuple[Chip, int]:
    """Return the chip and the number of chips for a Google Cloud slice name, such as v5e-8."""
    match = re.fullmatch(r"(\w+)(?:-([1-9]\d*))?", name.strip().lower().replace("v5litepod", "v5e"))
    if match and (chip := CHIPS.get(match[1])):
        chips, spare_cores = divmod(int(match[2] or chip.cores_in_name), chip.cores_in_name)
        if not spare_cores and chips in chip.sizes:
            return chip, chips
    names = "".join(f"\n  {each.slice_names()}" for each in CHIPS.values())
    raise InputError(f"There is no TPU {name!r} to plan or compile for. Name one of these slices:{names}")
