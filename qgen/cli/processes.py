"""How a long command runs: as one of torchrun's ranks, and until it is asked to end."""

import argparse
import contextlib
import datetime
import os
import signal
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from qgen.checkpoints.staging import Ranks
from qgen.cli import arguments


def own_device(args: argparse.Namespace) -> torch.device:
    if args.device is None and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return arguments.device_from(args.device)


@contextlib.contextmanager
def ranks() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in os.environ:
        yield Ranks()
        return
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))  # a rank with no shard waits for all
    try:
        yield Ranks(dist.group.WORLD)
        dist.barrier()  # else gloo's thread may still be freeing a tensor as Python ends, which aborts
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A request to terminate cleans up, as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
        yield
