"""Stop on a signal: at once, or during training after the current step."""

import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# SLURM, through submitit, sends SIGUSR2 shortly before a job's time is up.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2", "SIGBREAK") if hasattr(signal, name)]
# Windows kills at once on SIGTERM. Its Ctrl-Break arrives as SIGBREAK, which leaves time for a checkpoint.
STOP_REQUEST: int = getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def _handled(handler: Callable[[int, Any], None], numbers: Collection[int] = _SIGNALS) -> Iterator[None]:
    own = threading.current_thread() is threading.main_thread()  # other threads cannot set handlers
    wanted = [number for number in numbers if own and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def raising(but: Collection[int] = ()) -> Iterator[None]:
    """Make stop signals unwind the stack as Ctrl-C does. Those in `but` keep their handlers."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    with _handled(stop, [number for number in _SIGNALS if number not in but]):
        yield


class Deferred:
    """Defers signals until `deliver` or the end of the block. A second Ctrl-C is not deferred."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._stack = ExitStack()

    def __enter__(self) -> "Deferred":
        self._stack.enter_context(_handled(self._note))
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        self._stack.close()
        received, self.received = self.received, []
        for number in received if kind is None else []:
            signal.raise_signal(number)

    def deliver(self) -> None:
        """Pass the signals to the program's handlers, which may ignore them. Without any, another rank got one."""
        self.received = self.received or [signal.SIGTERM]
        self.__exit__(None)
        self.__enter__()

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            raise Stopped(number)
        self.received.append(number)
