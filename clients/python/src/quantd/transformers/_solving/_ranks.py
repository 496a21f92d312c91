"""This process's place among those that torchrun or accelerate started. They meet only in the daemon's session."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @classmethod
    def from_environment(cls) -> Ranks:
        rank, count = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if rank is None or count is None:
            return cls()
        if not (rank.isdecimal() and count.isdecimal() and int(rank) < int(count)):
            raise ValueError(f"RANK is {rank!r} and WORLD_SIZE is {count!r}; number the ranks from 0, or unset both")
        return cls(int(rank), int(count))

    def owns(self, name: str) -> bool:
        """Whether the work of this name is this rank's."""
        return zlib.crc32(name.encode()) % self.count == self.rank

    def device(self, given: str | torch.device | None) -> torch.device:
        """A GPU if there is one. Unless it is named by its number, the ranks of a machine take one each."""
        device = torch.device(given if given is not None else "cuda" if torch.cuda.is_available() else "cpu")
        if device.type != "cuda" or device.index is not None:
            return device
        local = int(os.environ.get("LOCAL_RANK", self.rank)) if self.count > 1 else torch.cuda.current_device()
        return torch.device("cuda", local % torch.cuda.device_count())
