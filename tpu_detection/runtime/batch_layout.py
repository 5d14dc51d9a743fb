"""How a config's batch is divided among micro-batches, chips and hosts."""

from tpu_detection.config import Config
from tpu_detection.errors import InputError
from tpu_detection.runtime.device import Device
from tpu_detection.wording import counted

_MAX_INFERENCE_BATCH_ON_TPU, _MAX_INFERENCE_BATCH_ELSEWHERE = 8, 2


class UnevenBatch(InputError):
    """The batch does not divide among the chips. The arguments are the message and the micro-batch size."""

    def __str__(self) -> str:
        return self.args[0]


def images_per_chip(config: Config, chips: int) -> int:
    """Return how many images each chip gets in one micro-batch."""
    size, parts = config.train.batch_size, config.train.micro_batches
    if size % (parts * chips):
        split = f" in {parts} micro_batches" if parts > 1 else ""
        lower = size - size % (parts * chips)
        choices = " or ".join(str(each) for each in (lower, lower + parts * chips) if each)
        raise UnevenBatch(
            f"train.batch_size is {size}{split}, which does not divide among the {counted(chips, 'chip')}. "
            f"It counts the images of all chips together: set it to {choices}, and scale optimizer.lr with it.",
            size // parts,
        )
    return size // (parts * chips)


def host_positions(config: Config, device: Device) -> list[range]:
    """Return, for each micro-batch, the indices in the batch of the images that this host loads."""
    whole = images_per_chip(config, device.chips) * device.chips
    own = whole // device.hosts.count
    starts = range(device.hosts.index * own, config.train.batch_size, whole)
    return [range(start, start + own) for start in starts]


def inference_batch(config: Config | None, device: Device) -> int:
    """Return the inference batch size of all chips together. It is capped, as training may have had more chips."""
    most = _MAX_INFERENCE_BATCH_ON_TPU if device.is_tpu else _MAX_INFERENCE_BATCH_ELSEWHERE
    trained = config.train.batch_size // config.train.micro_batches // device.chips if config else most
    return min(max(trained, 1), most) * device.chips
