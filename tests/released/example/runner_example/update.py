from runner_strategies import CapturedGraph, ModelInputs, Plugin, hookimpl


class CheckedInputs(Plugin):
    """Stops at an id or a position that a replayed kernel would read out of range. It waits for the device."""

    role = "graph_update"

    @hookimpl
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        limits = (inputs.token_ids, self.engine.model.vocab_size), (inputs.positions, self.engine.max_model_len)
        for values, limit in limits:
            if values.min() < 0 or values.max() >= limit:
                raise ValueError(f"{values.tolist()} is not all within 0 to {limit - 1}")
        graph.copy_inputs(inputs)
