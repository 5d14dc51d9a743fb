"""How a config's batch is divided among micro-batches, chips and hosts."""

from tpu_detection.config import Config
from tpu_detection.errors import InputError
from tpu_detection.runtime.device import Device

_MOST_INFERRED_ON_A_TPU, _MOST_INFERRED_ELSEWHERE = 8, 2


class UnevenBatch(InputError):
    """Its arguments are the message, and the images that the chips were to share."""

    def __str__(self) -> str:
        return self.args[0]


def images_per_chip(config: Config, chips: int) -> int:
    """In one call of the training step."""
    size, parts = config.train.batch_size, config.train.micro_batches
    if size % (parts * chips):
        split = f" in {parts} micro_batches" if parts > 1 else ""
        lower = size - size % (parts * chips)
        choices = " or ".join(str(each) for each in (lower, lower + parts * chips) if each)
        raise UnevenBatch(
            f"train.batch_size is {size}{split}, which does not divide among the {chips} chips. It counts the "
            f"images of all chips together: set it to {choices}, and scale optimizer.lr with it.",
            size // parts,
        )
    return size // (parts * chips)


def host_positions(config: Config, device: Device) -> list[range]:
    """The places in a batch that this host loads, for each micro-batch."""
    whole = images_per_chip(config, device.chips) * device.chips
    own = whole // device.hosts.count
    starts = range(device.hosts.index * own, config.train.batch_size, whole)
    return [range(start, start + own) for start in starts]


def inference_batch(config: Config | None, device: Device) -> int:
    """For all chips. A run may be scored on far less hardware than it trained on."""
    most = _MOST_INFERRED_ON_A_TPU if device.is_tpu else _MOST_INFERRED_ELSEWHERE
    trained = config.train.batch_size // config.train.micro_batches // device.chips if config else most
    return min(max(trained, 1), most) * device.chips
