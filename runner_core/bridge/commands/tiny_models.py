"""Tiny models with random weights and real head sizes, run through vLLM and compared with transformers."""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import SamplingParams

from runner_core.bridge.commands.engine import engine_flags, start
from runner_core.conformance.faults import Fault
from runner_core.profile.schema import Profile

VOCABULARY, NEW_TOKENS, FP8_BLOCK = 128, 6, 128
# The root mean square of the logprobs' errors. Those of a wrong model are near 2. FP8 rounds the activations too.
TOLERANCE, FP8_TOLERANCE = 0.15, 0.6
# The longest has two chunks. The first is long enough for latents to be expanded, and too long for the graphs.
PROMPTS, CHUNK = (3, 20, 300), 256
GRAPHS = {"sizes": [1, 4], "token_sizes": [64]}

COMMON: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 1024, "intermediate_size": 512}
COMMON |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2}
QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 128}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 256,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_shared_experts": 1,
    # Every expert is chosen, or rounding would flip near ties.
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}


def _random_model(settings: dict[str, Any]) -> Any:
    """Its weights are large enough for attention to be sharp, and no norm's gain is 1."""
    config = AutoConfig.for_model(**settings | COMMON)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    random = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        noise = torch.randn(tensor.shape, generator=random)
        tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else tensor + noise / 5)
    return model.eval()


def _in_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its values, a scale for each block, and the weight that these stand for."""
    scales = F.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0] / torch.finfo(torch.float8_e4m3fn).max
    spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def _quantize(folder: Path) -> Any:
    """Rewrites the checkpoint in DeepSeek's format. Returns the model with the same rounded weights, in float32."""
    restored = load_file(file := folder / "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in restored.items()}
    for name in [name for name in restored if "_proj" in name]:
        stored[name], stored[f"{name}_scale_inv"], restored[name] = _in_fp8(restored[name])
    with TemporaryDirectory() as other:
        save_file(restored, Path(other, file.name), metadata={"format": "pt"})
        shutil.copy(folder / "config.json", other)
        model = AutoModelForCausalLM.from_pretrained(other)
    save_file(stored, file, metadata={"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return model


def _profile(profile: Profile, with_drafts: bool) -> dict[str, Any]:
    """The user's backend, its options, and their graph mode. Their other choices may not suit these models."""
    given, backend = profile.as_data(), str(profile.backend)
    plugins = {backend: given["plugins"].get(backend, {})}
    if with_drafts:
        plugins["ngram"] = {"tokens": 2, "min_match": 1, "adaptive": False}
    strategies = {"proposer": "ngram"} if with_drafts else {}
    kept = {"backend": backend, "weights": given["weights"], "graph": given["graph"] | GRAPHS}
    return {**kept, "strategies": strategies, "plugins": plugins}


def _generate(folder: str, profile: dict[str, Any], dtype: torch.dtype, ranks: int) -> tuple[Any, dict[str, Any]]:
    """The outputs, and the first rank's statistics. The first request samples, with a penalty."""
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # so that an error arrives with its cause
    flags = (
        f"--dtype {str(dtype).removeprefix('torch.')} --tensor-parallel-size {ranks} --skip-tokenizer-init "
        f"--max-model-len 384 --max-num-seqs 4 --max-num-batched-tokens {CHUNK} --kv-cache-memory-bytes {32 << 20}"
    )
    llm = start({**engine_flags(folder, profile, flags.split()), "use_tqdm_on_load": False})
    # A long prompt holds every token, so that a lookup always finds drafts.
    prompts: Any = [{"prompt_token_ids": [(n + 37 * i) % VOCABULARY for i in range(n)]} for n in PROMPTS]
    params = [SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5) for _ in prompts]
    params[0] = SamplingParams(
        temperature=0.8, top_p=0.9, seed=0, presence_penalty=0.5, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5
    )
    return llm.generate(prompts, params, use_tqdm=False), llm.collective_rpc("runner_stats")[0]


def _errors(model: Any, output: Any) -> Tensor:
    """How far each reported logprob is from transformers' in float32."""
    prompt, answer = list(output.prompt_token_ids), output.outputs[0]
    if len(answer.token_ids) != NEW_TOKENS:
        raise Fault(f"a request ended after {len(answer.token_ids)} tokens: {answer.stop_reason}")
    with torch.no_grad():
        logits = model(torch.tensor([prompt + list(answer.token_ids)]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    rows = zip(logits.log_softmax(-1), answer.logprobs, strict=True)
    return torch.stack([entry.logprob - row[token] for row, reported in rows for token, entry in reported.items()])


def run(name: str, profile: Profile, dtype: torch.dtype, ranks: int) -> str:
    """Checks the model that `name` describes, and returns a summary. Raises `Fault` if its results are wrong."""
    model = _random_model(QWEN3 if "Qwen3" in name else DEEPSEEK)
    in_fp8, with_drafts = "FP8" in name, "drafts" in name
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if in_fp8:
            model = _quantize(Path(folder))
        outputs, stats = _generate(folder, _profile(profile, with_drafts), dtype, ranks)
    error = max(_errors(model, output).square().mean().sqrt().nan_to_num(torch.inf).item() for output in outputs)
    summary = (
        f"logprobs are {error:.2g} from transformers'; {stats['graph_replays']} of {stats['steps']} steps replayed"
    )
    if error > (FP8_TOLERANCE if in_fp8 else TOLERANCE):
        raise Fault(summary)
    if not stats["graph_replays"] and profile.graph.mode != "none":
        raise Fault(f"no step was replayed from a graph: {stats['eager_steps']}")
    if with_drafts and not stats["drafted"]:
        raise Fault("no token was drafted")
    return summary
