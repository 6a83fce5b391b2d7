"""The settings under which `VLLM_BATCH_INVARIANT=1` cannot keep its promise."""

from vllm.config import VllmConfig

from runner_core.selection import Selection
from runner_strategies import Refusal


def refuse_variance(config: VllmConfig, selection: Selection) -> None:
    """Raises `Refusal` if the same bits in every batch were asked for, and a setting would break that."""
    if not (engine := selection.engine).batch_invariant:
        return
    window_type = config.cache_config.mamba_cache_dtype
    rounds_windows = window_type not in ("auto", "float32", str(engine.model.dtype).removeprefix("torch."))
    obstacles = {
        f'packing = "{selection.packing}", which leaves products to torch': selection.packing != "always",
        "--enable-eplb, which changes the order in which experts are summed": config.parallel_config.enable_eplb,
        f"--mamba-cache-dtype {window_type}, which rounds a convolution's inputs only between steps": rounds_windows,
        "a pooling model, whose pooler runs on torch": not engine.generates,
    }
    if found := [obstacle for obstacle, is_present in obstacles.items() if is_present]:
        raise Refusal(f"VLLM_BATCH_INVARIANT cannot be promised with {'; or with '.join(found)}")
