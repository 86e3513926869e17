"""The `udg-bench` program."""

import gc
import os
import signal
import sys
import traceback
from types import FrameType

# Importing torch and planning make a million objects that stay, and Python would scan them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Exit at once on Ctrl-C during an import, which libraries would turn into all kinds of errors."""
    if any("importlib._bootstrap" in outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)):
        os.write(2, b"\nInterrupted.\n")
        os._exit(128 + number)
    raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        from udg_bench import cli

        cli.main(prog_name="udg-bench")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
