"""The loop that drives `solve`, `simulate` and `train` from Python, in chunks of a fraction of a second.

Compiled code cannot be interrupted. Between chunks Python can handle Ctrl-C, update a progress bar and save a
checkpoint.
"""

import contextvars
import functools
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

lazy from tqdm import tqdm

_CHUNK_SECONDS = 0.4

cancellation_event: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "cancellation_event", default=None
)
"""Ctrl-C reaches only the main thread. A worker thread stops after the chunk in which this event is set."""


class ChunkSizeController:
    """Chooses how many units of work, such as solver steps or blocks of updates, take `_CHUNK_SECONDS`.

    That amount is a chunk: one compiled call, after which Python can handle Ctrl-C and report progress.
    """

    def __init__(self, initial_size: int = 1) -> None:
        self.size = initial_size

    def record_duration(self, size: int, seconds: float) -> None:
        """Set the next `size` from the time that a chunk of `size` units took."""
        self.size = max(1, int(size * _CHUNK_SECONDS / seconds))


def run_in_chunks[State](
    state: State,
    advance: Callable[[State, int], State],
    count_remaining: Callable[[State], int],
    controller: ChunkSizeController,
    after_chunk: Callable[[State], Any],
) -> State:
    """Advance `state` until no work remains, and return it.

    Args:
        state: The state of the job.
        advance: Does that many units of work. It must wait for the device to finish them.
        count_remaining: Returns an upper bound on the units that remain, which is 0 only at the end.
        controller: Sizes the chunks.
        after_chunk: Is given the state after each chunk, to report or save progress.
    """
    while remaining := count_remaining(state):
        size = min(controller.size, remaining)
        start_time = time.perf_counter()
        state = advance(state, size)
        controller.record_duration(size, time.perf_counter() - start_time)
        after_chunk(state)
        if (event := cancellation_event.get()) and event.is_set():
            raise CancelledError
    return state


def create_progress_bar(progress: bool | None, total: int | None, unit: str) -> Any:
    """Return a tqdm bar. With `progress=None` it appears after a second, in a terminal or a notebook."""
    delay = 1.0 if progress is None else 0.0
    if sys.stderr is None:  # As under pythonw.exe.
        progress = False
    elif progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    bar_class = _create_bar_class()
    return bar_class(
        total=total, unit=unit, unit_scale=True, disable=not progress, delay=delay, leave=not delay
    )


@functools.cache
def _create_bar_class() -> Any:
    """Return a tqdm subclass that has no side effects on the user's process.

    tqdm's default lock fixes the `multiprocessing` start method, and its monitor thread outlives the bar.
    """

    class ProgressBar(tqdm):
        monitor_interval = 0

    ProgressBar.set_lock(threading.RLock())
    return ProgressBar
