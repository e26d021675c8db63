"""The benchmark's count of a step's work, against PyTorch's count of a real pass."""

import sys

import oracle
import pytest
import torch
from launching import TESTS
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

sys.path.append(str(TESTS / "bench"))
from flops import model_flops


def test_one_sample_costs_what_pytorch_counts_without_masked_attention_and_unused_logits(model):
    lm, length, completion = AutoModelForCausalLM.from_pretrained(model(), attn_implementation="eager"), 50, 20
    with FlopCounterMode(display=False) as counter:
        lm(torch.ones(1, length, dtype=torch.int64), logits_to_keep=completion).logits.sum().backward()
    config = lm.config
    masked = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * length * (length - 1) // 2
    counted = model_flops(config, [(length + 1 - completion, [completion])])
    assert counted == pytest.approx(counter.get_total_flops() - masked, rel=1e-4)


def test_a_group_pays_for_its_prompt_once(model):
    config = AutoModelForCausalLM.from_pretrained(model()).config
    apart, prompt = model_flops(config, [(100, [7]), (100, [30])]), model_flops(config, [(100, [])])
    assert prompt > 0 and model_flops(config, [(100, [7, 30])]) == apart - prompt


def test_a_hybrid_costs_its_projections_its_one_attention_layer_and_its_recurrence(model):
    lm, length = oracle.load_model(model("qwen3.5")), 50
    with FlopCounterMode(display=False) as counter:
        lm(torch.ones(1, length, dtype=torch.int64)).logits.sum().backward()
    config = lm.config
    attention = 12 * config.num_attention_heads * config.head_dim * length * (length + 1) // 2
    state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    projections = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert model_flops(config, [(1, [length])]) == projections + attention + 18 * state * length
