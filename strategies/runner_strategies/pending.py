"""Work that has been started, and whose result is needed only later."""

from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A handle to wait on. `finish` waits for the work, and returns its result.

    With `is_deferred`, nothing runs the work but `finish` itself.
    """

    def __init__(self, finish: Callable[[], Result], *, is_deferred: bool = False) -> None:
        self._finish: Callable[[], Result] | None = finish
        self._is_deferred = is_deferred

    def progress(self) -> None:
        """Does deferred work now. Call it while something else is under way. It waits for no other stream or rank."""
        if self._is_deferred:
            self.wait()

    def wait(self) -> Result:
        """The result. On an accelerator it is the current stream that waits, and not the host."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result
