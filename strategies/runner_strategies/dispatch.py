"""How a call to an operation reaches a backend's kernel, or else the operation's portable default."""

from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from inspect import signature
from typing import Any, TypeVar, cast

from attrs import frozen

Function = TypeVar("Function", bound=Callable[..., Any])
Operation = Callable[..., Any]  # a function that `operation` has decorated
Condition = Callable[..., object]
_Test = Callable[[tuple[Any, ...], dict[str, Any]], object]  # of a call's arguments and keywords


@frozen
class _Kernel:
    run: Callable[..., Any]
    accepts: _Test | None


def operation(default: Function) -> Function:
    """Makes a function an operation, for which a backend may have kernels.

    The function's first parameter is the backend, and its body is the portable default: plain torch or other
    operations, which must work on every device and inside a graph. A plugin calls its own operation as
    `my_operation(backend, ...)`.
    """

    @wraps(default)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        backend: KernelTable = arguments[0]
        for candidate in backend._kernels.get(dispatch, ()):
            if candidate.accepts is None or candidate.accepts(arguments, keywords):
                return candidate.run(*arguments, **keywords)
        backend.portable_operations.add(dispatch)
        return default(*arguments, **keywords)

    vars(dispatch)["is_operation"] = True
    return cast(Function, dispatch)


def kernel(implements: Operation, when: Condition | None = None) -> Callable[[Function], Function]:
    """Marks a backend's method as its kernel for an operation, such as `Backend.linear`.

    The method takes the operation's parameters. `when` says which operands it runs: it names the parameters that it
    needs, as in `lambda weight: weight.scales is None`, and `backend` names the first. A subclass's kernels are
    tried before those of its bases. If none accepts the operands, the portable default runs.
    """
    accepts = _test_of(implements, when)

    def mark(method: Function) -> Function:
        vars(method).setdefault("kernel_for", []).append((implements, accepts))
        return method

    return mark


def _test_of(implements: Operation, when: Condition | None) -> _Test | None:
    if not getattr(implements, "is_operation", False):
        raise TypeError(f"{implements!r} is not an operation, so it can have no kernel")
    if when is None:
        return None
    parameters = list(signature(implements).parameters.values())
    names = ["backend", *(parameter.name for parameter in parameters[1:])]
    wanted = []
    for name in signature(when).parameters:
        if name not in names:
            raise TypeError(f"`when` asks for '{name}', but {implements.__name__} has only {', '.join(names)}")
        wanted.append((names.index(name), name, parameters[names.index(name)].default))

    def accepts(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        given = len(arguments)
        return when(*[arguments[at] if at < given else keywords.get(name, default) for at, name, default in wanted])

    return accepts


class KernelTable:
    """The part of a backend that holds its kernels."""

    @cached_property
    def portable_operations(self) -> set[Operation]:
        """The operations whose portable default has run on this backend."""
        return set()

    def add_kernel(self, implements: Operation, function: Callable[..., Any], when: Condition | None = None) -> None:
        """Adds a kernel to this backend, ahead of those it has. `function` takes the backend and then the operands."""
        self._kernels.setdefault(implements, []).insert(0, _Kernel(function, _test_of(implements, when)))

    def has_kernel(self, implements: Operation) -> bool:
        """Whether some operands of this operation run natively."""
        return implements in self._kernels or self.overrides(implements)

    def overrides(self, implements: Operation) -> bool:
        """Whether the backend replaces the operation's method outright, as those written for release 0.1 do."""
        name = implements.__name__
        is_method = any(vars(base).get(name) is implements for base in type(self).__mro__)
        return is_method and getattr(type(self), name) is not implements

    @cached_property
    def _kernels(self) -> dict[Operation, list[_Kernel]]:
        table: dict[Operation, list[_Kernel]] = {}
        for implements, found in self._marked_methods():
            table.setdefault(implements, []).append(found)
        return table

    def _marked_methods(self) -> Iterator[tuple[Operation, _Kernel]]:
        for base in type(self).__mro__:
            for method in vars(base).values():
                for implements, accepts in getattr(method, "__dict__", {}).get("kernel_for", ()):
                    yield implements, _Kernel(method, accepts)
