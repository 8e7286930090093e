"""The rank and world size under torchrun, with a single-process fallback."""

import atexit
import os
import time
from datetime import timedelta

# A rank whose shard is fully cached waits until the other ranks have embedded theirs.
PROCESS_GROUP_TIMEOUT = timedelta(days=2)


def _is_torchrun_launch() -> bool:
    """WORLD_SIZE is not sufficient: a scheduler may set it for a script that uses one rank."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def shutdown_process_group() -> None:
    """Destroy the process group before the interpreter exits."""
    from torch import distributed

    # gloo's threads need the GIL to drop their last tensors, and abort if Python is exiting.
    time.sleep(0.25)
    if distributed.is_initialized():
        distributed.destroy_process_group()


class DistributedContext:
    """This process's rank among the processes that share the work.

    Sharding is opt-in, because a trainer may call the library from a single rank.

    Args:
        sharded: Whether to use all torchrun processes. Otherwise the world size is 1.
    """

    def __init__(self, sharded: bool = False) -> None:
        is_distributed = sharded and _is_torchrun_launch()
        self.rank = int(os.environ["RANK"]) if is_distributed else 0
        self.world_size = int(os.environ["WORLD_SIZE"]) if is_distributed else 1

    @property
    def is_main_process(self) -> bool:
        """Return whether this process has rank 0."""
        return self.rank == 0

    def shard_items[Item](self, items: list[Item]) -> list[Item]:
        """Select this rank's items in round-robin order.

        Args:
            items: The items of all ranks.

        Returns:
            Every `world_size`-th item, starting at `rank`.
        """
        return items[self.rank :: self.world_size]

    def all_gather_object[Item](self, item: Item) -> list[Item]:
        """Gather one object from every rank, initializing the process group if necessary.

        Args:
            item: This rank's picklable object.

        Returns:
            The objects in rank order, on every rank.
        """
        if self.world_size == 1:
            return [item]
        from torch import distributed

        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
            atexit.register(shutdown_process_group)
        items = [item] * self.world_size
        distributed.all_gather_object(items, item)
        return items
