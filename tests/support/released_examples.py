"""Inputs and plain references for the released_*.py programs."""

from types import SimpleNamespace

import numpy as np
import torch
from tiny import write_jsonl
from transformers import AutoModelForCausalLM

import train_grpo as tg

ALONE = SimpleNamespace(rank=0, size=1, gpu=False, gather=lambda value, group=None: [value])


def configured(*overrides, model="?"):
    return tg.load_config(None, [f"model.name={model}", "data.train=?", *overrides])


def live_config(folder, model, *overrides):
    """Two steps of two groups of four, on six prompts in their order. A completion earns its token ids' sum % 7 / 7."""
    path = write_jsonl(folder / "rows.jsonl", [{"prompt": f"Q{number}", "answer": 0} for number in range(6)])
    settings = f"""
        data.train={path} data.shuffle=false rewards=example_rewards:spread output_dir={folder}/run logger.verbose=true
        grpo.num_prompts_per_step=2 grpo.num_generations_per_prompt=4 grpo.max_num_steps=2 generation.max_new_tokens=12
        optimizer.lr=0.01 optimizer.eps=1e-3 optimizer.max_grad_norm=null vllm.kv_cache_gib=0.02
    """
    return configured(*settings.split(), *overrides, model=model)


def ids(text):
    """As the tiny tokenizer encodes it."""
    return [225 if letter == " " else ord(letter) - 28 for letter in text]


def prompt_of(token_ids=(10, 11, 12), content="Why?", **columns):
    return tg.Prompt("rows.jsonl", 7, content, "user: Why?", np.array(token_ids, np.int32), columns)


def sample_of(token_ids=(20, 21), group=0, index=0, prompt=None, version=0, **fields):
    """Its logprobs are -1, -2 and so on."""
    sample = tg.Sample.start(prompt or prompt_of(), group, index)
    sample.extend(token_ids, -1.0 - np.arange(len(token_ids)), version)
    for name, value in fields.items():
        setattr(sample, name, value)
    return sample


def said(role, content):
    return {"role": role, "content": content}


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def plain_logprobs(model, samples, temperature=1.0):
    """Of the sampled tokens, by transformers alone."""
    parts = []
    for sample in samples:
        tokens = torch.tensor(sample.token_ids.tolist())
        table = (model(tokens[None]).logits[0, :-1] / temperature).log_softmax(1)
        parts.append(table.gather(1, tokens[1:, None])[torch.tensor(sample.chosen[1:].tolist()), 0])
    return torch.cat(parts)


def plain_update(model, samples, lr):
    """A first, on-policy step of AdamW on the samples' advantages. Returns the loss and the gradient's norm."""
    advantages = torch.tensor([sample.advantage for sample in samples for _ in range(sample.chosen.sum())])
    (-advantages * plain_logprobs(model, samples)).mean().backward()
    norm = torch.cat([parameter.grad.ravel() for parameter in model.parameters()]).norm().item()
    torch.optim.AdamW(model.parameters(), lr, eps=1e-3, weight_decay=0).step()
    return -advantages.mean().item(), norm


def is_drawn_from(model, samples, temperature=1.0):
    drawn = torch.tensor(np.concatenate([sample.logprobs[sample.chosen] for sample in samples]))
    return len(drawn) > 0 and torch.allclose(drawn, plain_logprobs(model, samples, temperature), atol=1e-3)


def close_tensors(actual, expected):
    actual, expected = dict(actual), dict(expected)
    return actual.keys() == expected.keys() and all(torch.allclose(actual[n], expected[n], atol=1e-4) for n in expected)


def same_tensors(actual, expected):
    actual, expected = dict(actual), dict(expected)
    return actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in expected)
