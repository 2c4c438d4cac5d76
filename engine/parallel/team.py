"""The ranks' connections. Each rank watches for the end of another, even while it is idle or stuck in a step."""

import logging
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.errors import OutpostError

log = logging.getLogger(__name__)

Store = Any
"""Where ranks meet. torch exports no type for it."""
JOINING = timedelta(minutes=30)
"""Another host may still be downloading the model, or loading it."""
FOREVER = timedelta(days=3650)
"""An idle rank waits for the next step. The server's watchdog ends a step that is stuck."""


class Team:
    def __init__(self, store: Store, rank: int, size: int, device: str) -> None:
        """Returns once every rank has joined."""
        self.rank, self.size = rank, size
        self.lost: OutpostError | None = None
        self._watchers: list[threading.Thread] = []
        self._dismissal = threading.Lock()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=JOINING)
        self._host, self._watch = dist.new_group(timeout=FOREVER), dist.new_group(timeout=FOREVER)
        self.nccl: dist.ProcessGroup | None = None
        if device == "cuda":
            store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))
            if len({store.get(f"gpu/{each}") for each in range(size)}) == size:
                self.nccl = dist.new_group(backend="nccl", timeout=JOINING)
            elif rank == 0:
                log.warning("Ranks share a GPU, so they sum on the host, without graphs. Lower --tp-size for speed.")

    def add_up(self, values: Tensor) -> None:
        """Replaces `values` with their sum over the ranks."""
        if self.nccl:
            dist.all_reduce(values, group=self.nccl)
        else:
            dist.all_reduce(total := values.cpu().float(), group=self._host)
            values.copy_(total)

    def share(self, values: Tensor) -> None:
        """Replaces `values` with rank 0's."""
        if self.nccl and values.is_cuda:
            dist.broadcast(values, 0, group=self.nccl)
        else:
            dist.broadcast((copy := values.cpu()).view(torch.uint8), 0, group=self._host)
            values.copy_(copy)

    def watch_followers(self, on_loss: Callable[[OutpostError], None]) -> None:
        def watch(rank: int) -> None:
            self._wait_for(rank)
            error = OutpostError(f"Rank {rank} has stopped.", "Its log has the cause. Start the server again.")
            if self._dismiss(error):
                on_loss(error)
                if self.nccl:  # which, unlike gloo, would go on waiting for that rank
                    self.nccl.abort()

        self._watchers = [threading.Thread(target=watch, args=(rank,), daemon=True) for rank in range(1, self.size)]
        for watcher in self._watchers:
            watcher.start()

    def watch_leader(self) -> threading.Thread:
        """Ends this process when rank 0 says so, or is gone."""
        watcher = threading.Thread(target=lambda: os._exit(self._wait_for(0)), daemon=True)
        watcher.start()
        return watcher

    def close(self, error: OutpostError | None) -> None:
        """Ends the other ranks. For rank 0."""
        if self._dismiss(error) and self.nccl:
            self.nccl.abort()  # an orderly end would need the ranks that have just left
        for watcher in self._watchers:
            watcher.join(5)
        dist.destroy_process_group()

    def _wait_for(self, rank: int) -> int:
        """The exit status that `rank` sends, or 1 once its connection breaks."""
        try:
            dist.recv(status := torch.ones(1), rank, group=self._watch)
        except RuntimeError as error:
            log.log(logging.ERROR if self.rank else logging.DEBUG, "Rank %d is gone: %s", rank, error)
            return 1
        return int(status)

    def _dismiss(self, error: OutpostError | None) -> bool:
        """False if that has been done already."""
        if not self._dismissal.acquire(blocking=False):
            return False
        self.lost = error
        for rank in range(1, self.size):
            try:
                dist.send(torch.tensor([float(error is not None)]), rank, group=self._watch)
            except RuntimeError as failure:
                log.debug("Rank %d had gone already: %s", rank, failure)
        return True
