"""The other end of `workers`: a process that gets a `BatchMaker`, and then answers each job with its batch."""

import pickle
import socket
from contextlib import suppress

import cloudpickle
import torch

from tpu_detection.data.loading.shared_batches import SharedBatches
from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.process.orphans import end_with
from tpu_detection.process.portable_errors import portable


def serve(connection: int, memory: int, batch_bytes: int, parent: int) -> None:
    end_with(parent)
    torch.set_num_threads(1)
    keep_freed_memory()
    shared, trainer, make = SharedBatches(memory, batch_bytes), socket.socket(fileno=connection), None
    trainer.set_inheritable(False)  # The trainer learns of this process's death when the connection closes.
    trainer.setblocking(True)
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError), trainer.makefile("rb") as messages:
        maker = pickle.load(messages)
        while True:
            place, job = pickle.load(messages)
            try:
                make, maker = make or pickle.loads(maker), None
                shared.begin(place)
                answer = shared.pack(make(job, in_worker=True, empty=shared.empty))
            except Exception as error:  # A Dataset may raise anything.
                answer = portable(error, "a loader worker")
            trainer.sendall(cloudpickle.dumps(answer))
