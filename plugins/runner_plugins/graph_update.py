"""The two ways to give a captured graph a step's inputs."""

from runner_strategies import CapturedGraph, ModelInputs, Plugin, hookimpl, skippable


class StaticBuffers(Plugin):
    """Copies the inputs into the graph's buffers. That is enough where kernels read lengths from device memory."""

    role = "graph_update"

    @hookimpl
    @skippable
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        graph.copy_inputs(inputs)


class HostParams(Plugin):
    """Copies the inputs, and then updates each attention launch that takes lengths from the host, as on Ascend."""

    role = "graph_update"
    host_params = True

    @hookimpl
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        graph.copy_inputs(inputs)
        graph.run_tasks()
