import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shapes import SHAPES, model_config
from tiny import ARCHITECTURES, COMMON
from transformers import AutoConfig

from train_grpo import ConfigError, Layout, average_estimates, describe_positions, first_difference

DENSE, MOE = "Qwen2.5-7B-Instruct", "Qwen3-30B-A3B"


@pytest.mark.parametrize(
    ("name", "layout", "words"),
    [
        (DENSE, Layout(6, 4), "6 rank(s) do not divide into engines of TP x PP = 4"),
        (DENSE, Layout(8, 8), "TP 8 does not divide the model's attention heads (28)"),
        (DENSE, Layout(7, 7), "padded vocabulary (152064)"),
        (DENSE, Layout(32, 1, 32), "28 layers"),
        (DENSE, Layout(8, 2, 1, 2), "this model is dense"),
        (MOE, Layout(16, 2, 1, 4), "EP must be 1, TP (2) or ranks / PP (16), not 4"),
        (MOE, Layout(8, 4, 1, 2), "EP must be"),
        (MOE, Layout(256, 8, 1, 256), "128 experts are too few"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_cause(name, layout, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        layout.check(model_config(name))


def test_stages_must_have_the_same_kinds_of_attention():
    def gemma(*kinds):
        changes = {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}
        return AutoConfig.for_model(**COMMON | ARCHITECTURES["gemma3"] | changes)

    assert Layout(2, 1, 2).problem(gemma("sliding", "full", "full", "sliding")) is None
    assert Layout(2, 1, 2).problem(gemma("full", "full", "full")) is None
    assert Layout(2).problem(gemma("sliding", "full", "full")) is None
    assert "same mix" in Layout(2, 1, 2).problem(gemma("sliding", "full"))
    assert "same mix" in Layout(2, 1, 2).problem(gemma("sliding", "full", "sliding", "full", "full"))


@given(st.sampled_from(list(SHAPES)), st.integers(1, 128), *[st.sampled_from([1, 2, 3, 4, 8, 16])] * 3)
def test_what_is_accepted_or_suggested_keeps_the_rules(name, ranks, tensor, pipeline, expert):
    model = model_config(name)
    try:
        Layout(ranks, tensor, pipeline, expert).check(model)
        working = [(tensor, pipeline, expert)]
    except ConfigError as error:
        working = [tuple(map(int, re.findall(r"=(\d+)", line))) for line in str(error).splitlines()[1:]]
    assert working
    for tensor, pipeline, expert in working:
        layout = Layout(ranks, tensor, pipeline, expert)
        assert layout.engines * tensor * pipeline == ranks and model.get_text_config().num_attention_heads % tensor == 0
        assert expert == 1 or (expert == layout.data * tensor and layout.data in (1, layout.engines))
        assert expert == 1 or model.model_type != "qwen2"


@given(st.lists(st.integers(-(2**62), 2**62), min_size=1, max_size=4), st.integers(1, 4))
def test_estimates_average_to_the_whole_and_one_changed_copy_shows(parts, copies):
    estimates = [("w", (10 * len(parts), part * len(parts))) for part in parts] * copies
    assert average_estimates(estimates) == {"w": (10 * len(parts), sum(parts))}
    estimates[-1] = ("w", (10 * len(parts), estimates[-1][1][1] + 1))
    assert average_estimates(estimates)["w"][1] != sum(parts)


def test_the_first_request_that_differs_is_found():
    usual = [("a", [1]), ("b", [2])]
    assert first_difference(usual, usual) is None
    assert first_difference([("a", [1]), ("b", [3])], usual) == "b"
    assert first_difference(usual[:1], usual) == "b"
    assert first_difference(usual[::-1], usual) == "b"


def test_ranks_at_one_place_share_a_line():
    positions = dict.fromkeys(range(8), "waiting") | {3: "stuck"}
    assert describe_positions(positions) == "  ranks 0-2: waiting\n  rank 3: stuck\n  ranks 4-7: waiting"
