"""A connector's calls for each layer, made as late and as early as the pass allows, so that transfers overlap it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from runner_graph import call_on_host
from runner_strategies import Backend, CacheLayer

PerLayer = Callable[[str], None]


def _by_site(layers: Iterable[CacheLayer]) -> list[list[CacheLayer]]:
    """A layer that attends is followed by the other caches that it fills, such as its indexer's."""
    sites: list[list[CacheLayer]] = []
    for layer in layers:
        if hasattr(layer, "attend"):
            sites.append([layer])
        elif sites:
            sites[-1].append(layer)
    return sites


class LayerTransfers:
    """Awaits a layer's load just before it attends, and saves it just after. Each happens once in a step.

    The drafter's layers are awaited before it drafts, and saved after. A layer of the target that has not been seen
    to call `attend` is awaited before the pass, and saved with the drafter's.
    """

    def __init__(self) -> None:
        self._of_drafter: set[str] = set()
        self._seen: set[str] = set()  # the layers that have been seen to call `attend`
        self._loading: dict[str, list[Callable[[], None]]] = {}  # each with what is to follow its load
        self._unsaved: dict[str, None] = {}  # a set that keeps the layers' order

    def watch(self, layers: Sequence[CacheLayer], drafters_layers: Sequence[CacheLayer], backend: Backend) -> None:
        """Call it before the target's first pass. On the host, a whole graph then has two callbacks for each layer."""
        self._of_drafter = {layer.name for layer in drafters_layers}
        call: Callable[..., None] = call_on_host if backend.reads_on_host else lambda function: function()
        for site in _by_site(layers):
            first: Any = site[0]
            first.attend = partial(self._attend, call, [layer.name for layer in site], first.attend)
        for layer in (*layers, *drafters_layers):
            vars(layer)["receive"] = partial(self._after_load, layer.name, layer.receive)

    def _attend(
        self, call: Callable[..., None], names: Sequence[str], attend: Callable[..., Any], *operands: Any, **more: Any
    ) -> Any:
        self._seen.update(names)
        call(partial(self.await_loads, names))
        result = attend(*operands, **more)
        call(partial(self.save, names))
        return result

    def _after_load(self, name: str, function: Callable[..., None], *arguments: Any) -> None:
        if name in self._loading:
            self._loading[name].append(partial(function, *arguments))
        else:
            function(*arguments)

    def begin_step(self, names: Sequence[str], wait: PerLayer, save: PerLayer) -> None:
        self._wait, self._save = wait, save
        self._loading, self._unsaved = {name: [] for name in names}, dict.fromkeys(names)
        self.await_loads(name for name in names if name not in self._seen and name not in self._of_drafter)

    def await_loads(self, names: Iterable[str] | None = None) -> None:
        """For these layers, or for all that are left. A layer may convert another's pages too, so those come first."""
        followers = []
        for name in list(self._loading) if names is None else names:
            if name in self._loading:
                followers += self._loading.pop(name)
                self._wait(name)
        for function in followers:
            function()

    def save(self, names: Iterable[str] | None = None) -> None:
        """These layers, or all that are left."""
        for name in list(self._unsaved) if names is None else names:
            if name in self._unsaved:
                del self._unsaved[name]
                self._save(name)
