"""Choose the device that `train` plans for: one that is opened here, or a slice that is only described."""

from tpu_detection.backend import has_tpu
from tpu_detection.config.nested import set_values
from tpu_detection.errors import InputError
from tpu_detection.machine.pci import tpu_chips
from tpu_detection.runtime.device import Device, described_slice, open_device
from tpu_detection.runtime.offline.chips import parse_slice
from tpu_detection.training.planning.request import Request
from tpu_detection.wording import counted


def target_device(request: Request, name: str | None, tpu: str | None, precision: str | None, dry_run: bool) -> Device:
    """Return the device for `train`'s arguments. The config's `tpu` counts only where a missing TPU is asked for."""
    if tpu is not None and name not in (None, "tpu"):
        raise InputError(f"--tpu {tpu} and --device {name} name different devices. Remove one.")
    if dry_run and tpu is None and name == "tpu" and not has_tpu():
        tpu = (set_values(request.config) | dict(request.flags)).get("tpu")
        if tpu is None:
            raise InputError("This machine has no TPU. To plan for one, name its slice, as in --tpu v6e-8.")
    if tpu is None:
        return open_device(name, precision, every_chip_for="train")
    return described_slice(str(tpu), precision) if dry_run else _open_slice(str(tpu), precision)


def _open_slice(tpu: str, precision: str | None) -> Device:
    """Open this machine's TPU, and refuse to train on any but the named slice."""
    chip, chips = parse_slice(tpu)

    def refusal(found: str) -> InputError:
        return InputError(
            f"--tpu asks for a {tpu}, but {found}. Add --dry-run to plan for that slice, or leave out --tpu to train "
            "on what is here."
        )

    if not has_tpu():
        raise refusal("this machine has no TPU")
    if others := set(tpu_chips()) - {chip.name, "unknown"}:
        raise refusal(f"this machine's chips are {min(others)}")
    device = open_device("tpu", precision, every_chip_for="train")
    if device.chips != chips:
        raise refusal(f"this job has {counted(device.chips, 'chip')} and not {chips}")
    return device
