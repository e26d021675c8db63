"""A tiny model that is taught, on the spot, to call the example tools at random, and at times badly."""

import json
import random

import torch
from tiny import EOS, make_model
from transformers import AutoModelForCausalLM, AutoTokenizer

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
RESULTS = ["7", "12", "{'error': 'no luck'}", "{'error': 'The call is malformed. The tools are: add, mul, bad.'}"]


def written_call(rng):
    name = rng.choice(["add", "mul", "bad", "bad", "sub"])
    call = json.dumps({"name": name, "arguments": {"a": rng.randrange(1, 10), "b": 3}})
    return f"<tool_call>{call.replace(':', '?', rng.random() < 0.1)}</tool_call>"


def lesson(rng):
    text = f"<bos>add mul bad user: Try {rng.randrange(100)}<end>assistant: {written_call(rng)}<end>"
    second = written_call(rng) if rng.random() < 0.7 else "Done"
    return f"{text}tool: {rng.choice(RESULTS)}<end>assistant: {second}<end>tool: 7<end>assistant: Done<end>"


def make_tool_model(folder):
    make_model(folder, template=TEMPLATE, max_position_embeddings=512, attention_dropout=0.0, initializer_range=0.02)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, rng = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95)), random.Random(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps := 250)
    for _ in range(steps):
        lessons = [lesson(rng) for _ in range(4)]
        ids = tokenizer(lessons, padding=True, add_special_tokens=False, return_tensors="pt").input_ids
        model(ids, labels=ids.masked_fill(ids == EOS, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    return folder
