"""Presses Ctrl-C at a chosen line of fusestep's code."""

import signal
import sys
from pathlib import Path

import fusestep

SOURCE = str(Path(fusestep.__file__).parent)


def run_until(line, action):
    """Calls `action`, and sends SIGINT before the given one of the lines that it runs. Returns how many it ran."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        count += event == "line"
        if event == "line" and count == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    before, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        assert line is not None and count >= line
    else:
        assert line is None or count < line, "the interrupt was lost"
    finally:
        sys.settrace(before)
        left = signal.signal(signal.SIGINT, handler)
    assert left is signal.default_int_handler
    return count
