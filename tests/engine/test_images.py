"""Images and prompt embeddings, against transformers."""

import pytest
import torch

from support.checkpoints import tiny
from support.drafters import assert_drafts_match, record_drafts
from support.engines import engine
from support.hybrid_drafters import seeing_mtp
from support.images import FIRST, IMAGE_FLAGS, TEXTS, assert_answers_match, picture, tiny_vision
from support.marks import slow
from support.oracle import assert_matches, prompts, reference_model

GRAPHS = {"graph": {"sizes": [4], "token_sizes": [32]}}


def encoded(e):
    return e.stats["plugin_stats"]["multimodal"]["encoded"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"], scope="class")
class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def e(family):
        with engine(tiny_vision(family).checkpoint, GRAPHS, **IMAGE_FLAGS) as running:
            yield running

    def test_chunks_and_graphs(self, e, family):
        assert_answers_match(e, tiny_vision(family))
        assert encoded(e) == 3
        assert set(e.stats["eager_steps"]) == ({"an image"} if family == "gemma3" else set())
        assert e.stats["graph_replays"] >= 7

    def test_an_image_is_encoded_once_and_a_prefix_hit_may_end_within_it(self, e, family):
        vision, image, before = tiny_vision(family), picture(4), encoded(e)
        assert_answers_match(e, vision, [("Here is a photo: @a", image), ("The same photo, later: @", image)])
        [again] = assert_answers_match(e, vision, [("Here is a photo: @b", image)])
        assert encoded(e) == before + 1
        inside = again.prompt_token_ids[again.num_cached_tokens - 1 : again.num_cached_tokens + 1]
        assert inside == [vision.model.config.image_token_id] * 2

    def test_an_image_that_the_tower_rejects_fails_alone(self, e, family, monkeypatch):
        vision, model = tiny_vision(family), e.worker.get_model()
        with monkeypatch.context() as patch:
            patch.setattr(model, "embed_multimodal", lambda **_: 1 / 0)
            broken, plain = e.generate([vision.prompt("See: @ and more words here", picture(5)), vision.prompt("Hi")])
        assert "its image cannot be encoded: division by zero" in broken.outputs[0].stop_reason
        assert_matches(vision.oracle(), [plain])
        assert_answers_match(e, vision, [("See: @ and more words here", picture(5))])

    def test_an_error_without_a_message_is_named_by_its_type(self, e, family, monkeypatch):
        def fail(**_):
            raise AssertionError

        monkeypatch.setattr(e.worker.get_model(), "embed_multimodal", fail)
        [broken] = e.generate([tiny_vision(family).prompt("Look: @", picture(11))])
        assert "its image cannot be encoded: AssertionError()" in broken.outputs[0].stop_reason

    def test_new_weights_forget_old_encodings(self, e, family):
        assert_answers_match(e, tiny_vision(family), TEXTS[2:])
        before = encoded(e)
        e.on_ranks("reload_weights")
        assert_answers_match(e, tiny_vision(family), TEXTS[2:])
        assert encoded(e) == before + 1

    def test_the_tower_and_its_cache_are_in_the_memory_plan(self, e, family):
        assert e.stats["memory"]["plugin_scratch"] > 32 * 64 * 4


def test_a_preemption_within_an_image():
    vision, texts = tiny_vision("qwen3_vl"), [(f"{'x' * 9}@{'y' * 9}@", picture(n), picture(n + 1)) for n in (1, 3, 5)]
    tight = {"num_gpu_blocks_override": 9, "max_model_len": 96, "scheduler_reserve_full_isl": False}
    with engine(vision.checkpoint, {"graph": {"mode": "piecewise", "token_sizes": [32]}}, **IMAGE_FLAGS, **tight) as e:
        assert_answers_match(e, vision, texts, tokens=20)
        assert e.stats["preemptions"]


def test_an_mtp_head_drafts_with_the_rope_positions_of_images():
    pair = seeing_mtp(FIRST)
    with engine(pair.target, pair.profile(**GRAPHS), async_scheduling=True, **IMAGE_FLAGS) as e:
        made = record_drafts(e)
        assert_answers_match(e, tiny_vision("qwen3_5"), [("Is this @ a cat, or is it a dog?", FIRST)], tokens=16)
        assert e.stats["draft_graph_replays"]
    assert_drafts_match(pair, made)


@pytest.mark.parametrize("family", ["gemma3", slow("deepseek_v3")])
def test_prompt_embeddings(family):
    """Gemma scales the rows of its embedding, and must not scale those that are given."""
    model, (long, short, plain) = tiny(family), prompts(75, 9, 20)
    embed = reference_model(model).get_input_embeddings()
    given = [{"prompt_embeds": embed(torch.tensor(tokens)).detach()} for tokens in (long, short)]
    with engine(model, GRAPHS, enable_prompt_embeds=True) as e:
        outputs = e.generate([*given, plain]) + e.generate(given[:1])
        assert outputs[-1].num_cached_tokens == 64
        assert e.stats["graph_replays"]
    for output, tokens in zip(outputs, (long, short, plain, long), strict=True):
        output.prompt_token_ids = tokens
    assert_matches(model, outputs)
