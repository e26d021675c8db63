"""The benchmark's models, at a small width."""

import sys

import pytest
import torch
from launching import TESTS
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(TESTS / "bench"))
from make_model import END, SHAPES, SIZES, write_model


@pytest.mark.parametrize("shape", ["qwen2.5-1.5b", "qwen3-moe-2l", "qwen3.5-2b"])
def test_a_completion_ends_with_about_the_same_probability_at_each_token(shape, tmp_path):
    kind, _, rest = SHAPES[shape]
    small = dict(zip(SIZES, (4, 64, 64, 2, 1), strict=True)) | ({"num_experts": 8} if "num_experts" in rest else {})
    write_model(tmp_path, kind, rest | small, mean_length=100)
    chat = [{"role": "user", "content": "How many eggs are left after breakfast?"}]
    prompt = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(prompt).logits[0]
    assert 1 / 130 < logits.softmax(1)[:, END].median() < 1 / 70
