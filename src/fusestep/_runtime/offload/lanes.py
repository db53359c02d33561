"""Copies between a device and the host, on streams of their own. Every wait of offload is one of these methods."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    """Returns whether a device's copies run in the background. On other devices each copy blocks."""
    return device.type == "cuda"


class Done(NamedTuple):
    """Marks the end of some copies, for the host or the device to wait for."""

    event: torch.cuda.Event | None = None
    device_stream: torch.cuda.Stream | None = None  # the stream that was current when they were started

    def hold_host(self) -> None:
        """Blocks the host until the copies have ended."""
        if self.event:
            self.event.synchronize()

    def hold_device(self) -> None:
        """Makes the device's later work wait for them, while the host goes on."""
        if self.event and self.device_stream:
            self.device_stream.wait_event(self.event)


class Lane:
    """A stream for copies in one direction between one device and the host."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if has_streams(device) else None

    def follow_device(self) -> None:
        """Makes later copies wait for the work that the device has been given so far."""
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(self.device))

    @torch.no_grad()
    def copy(self, pairs: list[tuple[Tensor, Tensor]]) -> Done:
        """Starts to copy the second of each pair into the first."""
        if not self.stream:
            for target, source in pairs:
                target.copy_(source)
            return Done()
        with torch.cuda.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return Done(self.stream.record_event(), torch.cuda.current_stream(self.device))


# Two streams, since the bus carries both directions at once.


@cache
def to_host(device: torch.device) -> Lane:
    return Lane(device)


@cache
def to_device(device: torch.device) -> Lane:
    return Lane(device)
