from runner_strategies import CapturedGraph, ModelInputs, Plugin, hookimpl


class StaticBuffers(Plugin):
    """Every kernel reads its lengths from device memory, so an update is a few copies."""

    role = "graph_update"

    @hookimpl
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        graph.copy_inputs(inputs)


class HostParams(Plugin):
    """Attention takes its lengths by value from the host, so each such launch is reissued every step."""

    role = "graph_update"
    host_params = True

    @hookimpl
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        graph.copy_inputs(inputs)
        graph.run_tasks()
