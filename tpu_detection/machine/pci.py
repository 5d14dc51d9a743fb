"""Count TPU chips on the PCI bus, which needs neither libtpu nor the network."""

from pathlib import Path

_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# Google's other PCI devices, such as its network card, have other ids.
_TPU_IDS = {
    "0x0027": "v3",
    "0x0056": "unknown",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}


def count_tpu_chips() -> int:
    return len(tpu_chips())


def tpu_chips() -> list[str]:
    """Return each chip's generation, such as v5e."""
    vendors = [vendor for vendor in _DEVICES.glob("*/vendor") if vendor.read_text().strip() == _GOOGLE]
    ids = (vendor.with_name("device").read_text().strip() for vendor in vendors)
    return [_TPU_IDS[each] for each in ids if each in _TPU_IDS]
