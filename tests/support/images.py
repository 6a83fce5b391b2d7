"""Tiny checkpoints that take images, with their processors, and what transformers makes of a prompt with images."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from support.checkpoints import VOCAB, save
from support.engines import greedy
from support.hybrids import FULL, LINEAR
from support.multimodal import QWEN_TOWER, TOWER, multimodal_model
from support.oracle import assert_matches

QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
GEMMA_TOKENS = {
    "boi_token_index": "<start_of_image>",
    "eoi_token_index": "<end_of_image>",
    "image_token_index": "<image_soft_token>",
}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PARTS = "{% for turn in messages %}{% for part in turn.content %}{{ part.text or '@' }}{% endfor %}{% endfor %}"
ONE_KV_HEAD = {"num_key_value_heads": 1}  # so that two tensor ranks can divide its cache
QWEN_PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
GEMMA_IMAGE_TOKENS = 16  # fewer than its window, and more than a block leaves


def picture(seed, width=40, height=32):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def _tokenizer(specials, **names):
    words = ["<pad>", "<s>", "</s>", *map(chr, range(128)), "\n\n", "\n\n\n", "\n\n\n\n"]
    words += [f"<{index}>" for index in range(len(words), VOCAB - len(specials))] + list(specials)
    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(specials))
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=names, **usual)


def _qwen_processor():
    size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size, **QWEN_PATCHES),
        video_processor=transformers.Qwen3VLVideoProcessor(size=size, **QWEN_PATCHES),
        tokenizer=_tokenizer(QWEN_TOKENS.values()),
        chat_template=PARTS.replace("@", QWEN_IMAGE),
    )


def _gemma_processor():
    names = dict(zip(("boi_token", "eoi_token", "image_token"), GEMMA_TOKENS.values(), strict=True))
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        _tokenizer(GEMMA_TOKENS.values(), **names),
        image_seq_length=GEMMA_IMAGE_TOKENS,
    )


class Seeing(torch.nn.Module):
    """An oracle for `assert_matches`: the model, with these images in its prompt."""

    def __init__(self, vision, images):
        super().__init__()
        self.vision = vision
        self.pixels = dict(vision.processor.image_processor(images, return_tensors="pt")) if images else {}
        self.pixels.pop("num_crops", None)

    def forward(self, tokens, **options):
        model = self.vision.model
        types = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        model.model.rope_deltas = None
        return model(tokens, **self.pixels, **{types: (tokens == model.config.image_token_id).long()}, **options)


class Vision(SimpleNamespace):
    def prompt(self, text, *images):
        """Each `@` in the text stands for an image."""
        return {
            "prompt": text.replace("@", self.placeholder),
            "multi_modal_data": {"image": list(images)} if images else {},
        }

    def oracle(self, *images):
        return Seeing(self, list(images))


@cache
def tiny_vision(model_type):
    if is_gemma := model_type == "gemma3":
        tower = {**TOWER, "image_size": 32, "patch_size": 4}
        model = multimodal_model(
            model_type,
            {"sliding_window": 24, **ONE_KV_HEAD},
            vision_config=tower,
            mm_tokens_per_image=GEMMA_IMAGE_TOKENS,
        )
    else:
        tower = {**QWEN_TOWER, **QWEN_PATCHES, "depth": 2, "num_position_embeddings": 16}
        tower |= {"deepstack_visual_indexes": [0, 1]} if model_type == "qwen3_vl" else {}
        text = {"layer_types": [LINEAR, FULL] * 2} if model_type == "qwen3_5" else {}
        model = multimodal_model(model_type, text | ONE_KV_HEAD, vision_config=tower)
    processor, tokens = (_gemma_processor(), GEMMA_TOKENS) if is_gemma else (_qwen_processor(), QWEN_TOKENS)
    for key, token in tokens.items():
        setattr(model.config, key, token_id := processor.tokenizer.convert_tokens_to_ids(token))
        model.lm_head.weight.data[token_id] *= 0.01  # so that no answer has one
    processor.save_pretrained(checkpoint := save(model))
    placeholder = "<start_of_image>" if is_gemma else QWEN_IMAGE
    return Vision(model=model, checkpoint=checkpoint, processor=processor, placeholder=placeholder)


IMAGE_FLAGS = {
    "skip_tokenizer_init": False,
    "max_num_batched_tokens": 32,
    "limit_mm_per_prompt": {"image": 2, "video": 0},
}
FIRST, SECOND, THIRD = picture(1), picture(2, 24, 56), picture(3)
# The images begin at odd places, so that blocks of 16 and chunks of 32 end within them.
TEXTS = [("Look at these two: @ and then@. Which?", FIRST, SECOND), ("Just text.",), ("@", THIRD)]


def assert_answers_match(e, vision, texts=TEXTS, tokens=8):
    outputs = e.generate([vision.prompt(*text) for text in texts], greedy(tokens))
    for (_, *images), output in zip(texts, outputs, strict=True):
        assert_matches(vision.oracle(*images), [output])
    return outputs
