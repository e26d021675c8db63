"""Random layers with a paged KV cache for the decode kernels, and the same step in plain PyTorch."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

PAGE = 16


def random_step(lengths, hidden, width, heads, kv_heads, size, *, layers=2, bias=False, norms=False, **where):
    """The arguments of `decode`. A length of 0 is a row of padding. What no sequence has written is NaN."""

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, device=where.get("device")) * scale).to(**where)

    def linear(rows, columns):
        return normal(rows, columns, scale=columns**-0.5)

    def norm(length):
        return 1 + normal(length, scale=0.2)

    lengths = torch.tensor(lengths, dtype=torch.int32, device=where.get("device"))
    rows, columns = len(lengths), int(lengths.max()) // PAGE + 1
    pages = torch.randperm(rows * columns, device=lengths.device).view(rows, columns)
    positions = (lengths.long() - 1).clamp(min=0)
    slots = pages.gather(1, positions[:, None] // PAGE)[:, 0] * PAGE + positions % PAGE
    is_unwritten = torch.arange(columns * PAGE, device=lengths.device) >= positions[:, None]
    angles = torch.arange(columns * PAGE)[:, None] * 1e4 ** -torch.linspace(0, 1, size // 2)
    shared = {"pages": pages.int(), "lengths": lengths, "slots": torch.where(lengths > 0, slots, -1)}
    shared |= {"rotary_table": torch.cat([angles.cos(), angles.sin()], 1).to(**where)}

    def layer():
        cache = normal(rows * columns, PAGE, kv_heads, 2 * size)
        cache[pages.flatten()] = cache[pages.flatten()].masked_fill(is_unwritten.view(-1, PAGE, 1, 1), torch.nan)
        return SimpleNamespace(
            attention_norm=norm(hidden),
            qkv=linear((heads + 2 * kv_heads) * size, hidden),
            qkv_bias=normal((heads + 2 * kv_heads) * size) if bias else None,
            query_norm=norm(size) if norms else None,
            key_norm=norm(size) if norms else None,
            output=linear(hidden, heads * size),
            mlp_norm=norm(hidden),
            gate_up=linear(2 * width, hidden),
            down=linear(hidden, width),
            cache=cache.transpose(1, 2),
            epsilon=1e-2,
            attention_scale=2 * size**-0.5,
            **shared,
        )

    return normal(rows, hidden), positions, [layer() for _ in range(layers)], norm(hidden)


def plain_step(embedded, positions, layers, final_norm):
    """In float32 and a row at a time, without padding. Returns hidden states and each layer's new cache entries."""

    def norm(values, weight):
        return values if weight is None else F.rms_norm(values, weight.shape, weight.float(), layers[0].epsilon)

    def attention(layer, row, qkv):
        _, kv_heads, _, both = layer.cache.shape
        qkv = qkv.view(-1, both // 2)
        cos, sin = layer.rotary_table[positions[row]].float().chunk(2)

        def rotate(heads):
            first, second = heads.chunk(2, 1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], 1)

        query, key, value = qkv.split([len(qkv) - 2 * kv_heads, kv_heads, kv_heads])
        entry = torch.cat([rotate(norm(key, layer.key_norm)), value], 1)
        earlier = layer.cache[layer.pages[row].long()].transpose(0, 1).flatten(1, 2)[:, : positions[row]]
        keys, values = torch.cat([earlier.float(), entry[:, None]], 1).chunk(2, 2)
        query = rotate(norm(query, layer.query_norm)).view(kv_heads, -1, both // 2)
        return ((query @ keys.mT * layer.attention_scale).softmax(2) @ values).flatten(), entry

    rows = layers[0].lengths.nonzero()[:, 0]
    hidden, entries = embedded[rows].float(), []
    for layer in layers:
        qkv = norm(hidden, layer.attention_norm) @ layer.qkv.float().T
        qkv += 0 if layer.qkv_bias is None else layer.qkv_bias
        mixed, new = zip(*(attention(layer, *pair) for pair in zip(rows.tolist(), qkv, strict=True)), strict=True)
        entries.append(torch.stack(new))
        hidden = hidden + torch.stack(mixed) @ layer.output.float().T
        gate, value = (norm(hidden, layer.mlp_norm) @ layer.gate_up.float().T).chunk(2, 1)
        hidden = hidden + (F.silu(gate) * value) @ layer.down.float().T
    return norm(hidden, final_norm), entries


def gaps(decode, step):
    """The relative errors of the hidden states and of each layer's new cache entries, and if no others changed."""
    layers = step[2]
    expected, entries = plain_step(*step)
    before = [layer.cache.clone() for layer in layers]
    is_real = layers[0].lengths > 0
    pairs, is_clean = [(decode(*step)[is_real], expected)], True
    for layer, cache, new in zip(layers, before, entries, strict=True):
        place = layer.slots[is_real] // PAGE, slice(None), layer.slots[is_real] % PAGE
        pairs.append((layer.cache[place], new))
        cache[place] = layer.cache[place]
        is_clean &= torch.equal(cache.nan_to_num(), layer.cache.nan_to_num())
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs], is_clean
