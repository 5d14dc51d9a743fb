"""Count TPU chips on the PCI bus, which needs neither libtpu nor the network."""

from pathlib import Path

_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# Google's other PCI devices, such as its network card, have other ids.
_TPU_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count_tpu_chips() -> int:
    return sum(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPU_IDS
        for vendor in _DEVICES.glob("*/vendor")
    )
