from runner_strategies import WeightFormat


class CompressedTensors(WeightFormat):
    """Symmetric int8 or FP8 weights from llm-compressor, scaled by block, channel or tensor."""

    vllm_adapter = "runner_plugins.formats.compressed_tensors.vllm_adapter"
