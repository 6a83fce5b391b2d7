"""How a call to an operation reaches a backend's kernel, or else the operation's portable default."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property, wraps
from inspect import getattr_static, signature
from typing import Any, TypeVar, cast

from attrs import evolve, frozen

Function = TypeVar("Function", bound=Callable[..., Any])
Operation = Callable[..., Any]  # a function that `operation` has decorated
Condition = Callable[..., object]
_Test = Callable[[tuple[Any, ...], dict[str, Any]], object]  # of a call's arguments and keywords


class Extensible:
    """An operand that has gained features since kernels were first written for it.

    A kernel gets such an operand only if it names each of the operand's `extensions` under `honours`. So a kernel that
    knows nothing of a feature is passed over, and so is a method that overrides the operation.
    """

    __slots__ = ()

    @property
    def extensions(self) -> frozenset[str]:
        """The names of the newer features that this operand uses."""
        return frozenset()


@frozen
class _Kernel:
    run: Callable[..., Any]
    when: Condition | None
    accepts: _Test | None  # calls `when` with the operands that it names
    honours: frozenset[str]


def operation(default: Function) -> Function:
    """Makes a function an operation, for which a backend may have kernels.

    The function's first parameter is the backend, and its body is the portable default: plain torch or other
    operations, which must work on every device and inside a graph. A plugin calls its own operation as
    `my_operation(backend, ...)`.
    """

    @wraps(default)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        backend: KernelTable = arguments[0]
        for candidate in backend._kernels_by_operation.get(dispatch, ()):
            if candidate.accepts is None or candidate.accepts(arguments, keywords):
                return candidate.run(*arguments, **keywords)
        backend.portable_operations.add(dispatch)
        return default(*arguments, **keywords)

    vars(dispatch)["is_operation"] = True
    return cast(Function, dispatch)


def kernel(
    implements: Operation, when: Condition | None = None, honours: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Marks a backend's method as its kernel for an operation, such as `Backend.linear`.

    The method has the operation's parameters and defaults, but a name of its own. `when` says which operands it
    accepts. It names the parameters that it needs, as in `lambda weight: weight.scales is None`, and `backend` names
    the first. A subclass's kernels are tried before those of its bases, and one class's in the order of their
    definition. If none accepts the operands, the portable default runs.

    `honours` names the `extensions` of a `Scoring`, `Routing`, `ExpertMLP` or `Activation` that the kernel implements.
    It is never given an operand with any other.
    """
    accepts = _test_of(implements, when, honours)

    def mark(method: Function) -> Function:
        vars(method).setdefault("kernel_for", []).append((implements, when, accepts, frozenset(honours)))
        return method

    return mark


def _test_of(implements: Operation, when: Condition | None, honours: Collection[str] = ()) -> _Test | None:
    if not getattr(implements, "is_operation", False):
        raise TypeError(f"{implements!r} is not an operation, so it can have no kernel")
    test = _condition_test(implements, when)
    for at, parameter in enumerate(signature(implements).parameters.values()):
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Extensible):
            test = _extensions_test(at, parameter.name, frozenset(honours), test)
    return test


def _extensions_test(at: int, name: str, honoured: frozenset[str], then: _Test | None) -> _Test:
    def accepts(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        operand = arguments[at] if at < len(arguments) else keywords.get(name)
        if isinstance(operand, Extensible) and not operand.extensions <= honoured:
            return False
        return then is None or then(arguments, keywords)

    return accepts


def _guarded(override: Any, implements: Operation, accepts: _Test) -> Callable[..., Any]:
    """A method that overrides an operation cannot decline, so operands with extensions go around it."""

    @wraps(implements, updated=())
    def guarded(backend: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not accepts((backend, *arguments), keywords):
            return implements(backend, *arguments, **keywords)
        bound = override.__get__(backend, type(backend)) if hasattr(type(override), "__get__") else override
        return bound(*arguments, **keywords)

    vars(guarded)["is_guarded"] = True
    return guarded


def _condition_test(implements: Operation, when: Condition | None) -> _Test | None:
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

    if len(wanted) != 1:
        return accepts
    # Most conditions name one operand. An eager step tests them in every layer, so they get a shorter path.
    at, name, default = wanted[0]
    return lambda arguments, keywords: when(arguments[at] if at < len(arguments) else keywords.get(name, default))


def _marks(method: object) -> list[tuple[Operation, Condition | None, _Test | None, frozenset[str]]]:
    return list(getattr(method, "__dict__", {}).get("kernel_for", ()))


class KernelTable:
    """The part of a backend that holds its kernels."""

    int32_lengths: bool = False
    """Whether its kernels want the `query_starts` and `kv_lens` of `Sequences` in int32. Otherwise they are int64."""
    bounds_queries: bool = False
    """Whether its kernels want `Sequences.max_query_len`. Decode graphs then take no query that is longer than a
    token and its drafts, whatever the classifier says."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name, method in vars(cls).items():
            if _marks(method) and getattr(getattr(super(cls, cls), name, None), "is_operation", False):
                raise TypeError(f"the kernel {cls.__name__}.{name} would hide the operation of that name; rename it")
        operations = [item for base in cls.__mro__ for item in vars(base).items() if hasattr(item[1], "is_operation")]
        for name, implements in operations:
            method = getattr_static(cls, name)
            if method is not implements and not hasattr(method, "is_guarded") and (test := _test_of(implements, None)):
                setattr(cls, name, _guarded(method, implements, test))

    @cached_property
    def portable_operations(self) -> set[Operation]:
        """The operations whose portable default has run on this backend."""
        return set()

    def add_kernel(
        self,
        implements: Operation,
        function: Callable[..., Any],
        when: Condition | None = None,
        honours: Collection[str] = (),
    ) -> None:
        """Adds a kernel to this backend, ahead of those it has. Adding the same one again only moves it ahead.

        `function` takes the backend and then the operands. `when` and `honours` are as for `kernel`.
        """
        table = self._kernels_by_operation
        others = [old for old in table.get(implements, ()) if (old.run, old.when) != (function, when)]
        table[implements] = [_Kernel(function, when, _test_of(implements, when, honours), frozenset(honours)), *others]

    def wrap_kernels(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Replaces each kernel that it has now with `wrap(kernel)`, such as to note or time its calls."""
        for kernels in self._kernels_by_operation.values():
            kernels[:] = [evolve(old, run=wrap(old.run)) for old in kernels]

    def has_kernel(self, implements: Operation) -> bool:
        """Whether some operands of this operation run natively."""
        return implements in self._kernels_by_operation or self.overrides(implements)

    def honours(self, implements: Operation, extension: str) -> bool:
        """Whether one of its kernels for this operation takes operands with this extension."""
        kernels = () if self.overrides(implements) else self._kernels_by_operation.get(implements, ())
        return any(extension in each.honours for each in kernels)

    def overrides(self, implements: Operation) -> bool:
        """Whether the backend replaces the operation's method outright, as those written for release 0.1 do."""
        name = implements.__name__
        is_method = any(vars(base).get(name) is implements for base in type(self).__mro__)
        return is_method and getattr(type(self), name) is not implements

    @cached_property
    def _kernels_by_operation(self) -> dict[Operation, list[_Kernel]]:
        table: dict[Operation, list[_Kernel]] = {}
        for implements, found in self._marked_methods():
            table.setdefault(implements, []).append(found)
        return table

    def _marked_methods(self) -> Iterator[tuple[Operation, _Kernel]]:
        for base in type(self).__mro__:
            for name, method in vars(base).items():
                for implements, when, accepts, honours in _marks(method):
                    # A subclass may override a kernel as it does any method. A marked override is a kernel of its own.
                    override = getattr(type(self), name)
                    yield implements, _Kernel(method if _marks(override) else override, when, accepts, honours)
