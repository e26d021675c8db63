"""The kernels of configs/kernels/ against plain PyTorch.

The GPU tests call these at real sizes. As a script under TRITON_INTERPRET=1, it runs small ones on the CPU in float32.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import plain_decode
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import train_grpo

decode = train_grpo._shipped_kernel("decode", "decode")
draw = train_grpo._shipped_kernel("sampling", "draw")
attention = train_grpo._shipped_kernel("attention", "attention")
sum_of_hashes = train_grpo._shipped_kernel("fingerprint", "sum_of_hashes")


def attention_gaps(queries, keys, heads, kv_heads, size, **where):
    """Of the output and the three gradients. `queries` and `keys` are the segments' lengths."""
    device = where.get("device")
    bounds = [torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device) for lengths in (queries, keys)]
    shapes = [(sum(queries), heads), (sum(keys), kv_heads), (sum(keys), kv_heads), (sum(queries), heads)]
    *inputs, upstream = (torch.randn(*shape, size, device=device).to(**where) for shape in shapes)
    scale = 2 * size**-0.5

    def plain(query, key, value):
        outputs = []
        for segment in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            rows, columns = len(segment[0]), len(segment[1])
            mask = torch.ones(rows, columns, dtype=torch.bool, device=device).tril(columns - rows)
            by_head = (x.transpose(0, 1)[None] for x in segment)
            outputs.append(F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)[0])
        return torch.cat(outputs, 1).transpose(0, 1)

    def results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        output = function(*leaves)
        return output, *torch.autograd.grad(output, leaves, upstream.to(dtype))

    ours = results(lambda *leaves: attention(*leaves, *bounds, scale)[0], upstream.dtype)
    return [((a - b).norm() / b.norm()).item() for a, b in zip(ours, results(plain, torch.float32), strict=True)]


def sampling_figures(logits, temperature, draws):
    """Draw from one row of logits: with one seed at many positions, and with many seeds at one."""
    numbers = torch.arange(draws, device=logits.device)
    seeds, positions = torch.where(numbers % 2 == 0, 2**62 + 5, -numbers), torch.where(numbers % 2 == 0, numbers, 7)
    rows, temperatures = logits.expand(draws, -1), torch.full((draws,), temperature, device=logits.device)
    tokens, logprobs = (column[:, 0] for column in draw(rows, temperatures, seeds, positions))
    expected = (logits.double() / temperature).log_softmax(0)
    counts, wanted = tokens.bincount(minlength=len(logits)), draws * expected.exp()
    is_common = wanted >= 5  # the others count as one
    counts, wanted = (torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (counts, wanted))
    chi_square = ((counts - wanted).square() / wanted.clamp(min=1e-9)).sum().item()
    greedy, greedy_logprob = draw(rows[:1], temperatures * 0, seeds, positions)
    return {
        "deviations": (chi_square - len(counts) + 1) / (2 * len(counts) - 2) ** 0.5,
        "logprob gap": (logprobs - expected[tokens]).abs().max().item(),
        "repeats in another row": draw(rows[:9], temperatures, seeds[5:], positions[5:])[0][:, 0].equal(tokens[5:14]),
        "greedy": greedy.item() == logits.argmax().item(),
        "greedy logprob gap": abs(greedy_logprob.item() - logits.double().log_softmax(0).max().item()),
    }


def both_fingerprints(values):
    """The kernel's and PyTorch's, of a tensor and of views of it."""
    views = values, values.T, values.flatten()[3:], values[0, 0], values[:, ::2]
    return [[int(sum_of_hashes(view)), int(train_grpo.fingerprint(view.cpu()))] for view in views]


def on_the_cpu():
    torch.manual_seed(0)

    def decode_gaps(lengths, *sizes, **options):
        return plain_decode.gaps(decode, plain_decode.random_step(lengths, *sizes, **options, dtype=torch.float32))

    decoded = {
        "one long row": decode_gaps([300, 0], 384, 192, 4, 2, 32, bias=True, layers=1),
        "unequal rows": decode_gaps([1, 17, 640, 0, 65], 128, 64, 2, 1, 32, norms=True),
    }
    with patch.dict(decode.__globals__, SMALL_BATCH=2):
        decoded["large batch"] = decode_gaps([3] * 9 + [300, 0], 64, 64, 2, 2, 32, layers=1)
    logits = torch.tensor([0.0, 1, -1, 0.5, *[-torch.inf] * 4, 1.1, -9, 0.9])
    with patch.dict(draw.__globals__, BLOCK=4):
        sampled = sampling_figures(logits, 0.7, 300)
    attended = attention_gaps([130, 5, 100, 1, 64], [130, 135, 230, 131, 64], 4, 2, 32, dtype=torch.float32)
    hashed = both_fingerprints(torch.randn(130, 100))
    return {"decode": decoded, "sampling": sampled, "attention": attended, "fingerprints": hashed}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(on_the_cpu()))
