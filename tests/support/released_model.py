"""A program against the released LoRA helpers, packed model and head. See released_usage.py."""

import math
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from released_examples import plain_logprobs, plain_model, same_tensors, sample_of
from released_usage import close, has, raises
from safetensors.torch import load_file
from tiny import make_adapter, make_model
from torch import tensor

import train_grpo as tg

QUERY = "model.layers.0.self_attn.q_proj"


def packed_model(folder, replays_routing=False):
    files = tg.ModelFiles(tg.ModelConfig(name=str(folder)))
    lm, stored = tg.build_model(files, torch.float32, "packed").eval(), tg.open_checkpoint(files)
    for name, parameter in lm.named_parameters():
        tg.fill_tensor(parameter.data, name, lm, files, stored)
    lm.set_output_embeddings(tg.ChunkedHead(lm.get_output_embeddings(), files.config, 0.5, False))
    return tg.PackedModel(lm, True, 256, replays_routing)


def check_merging_adapters():
    assert tg.is_adapter("a.lora_A.default.weight") and not tg.is_adapter("a.weight")
    assert tg.peft_name("a.lora_A.default.weight") == "base_model.model.a.lora_A.weight"
    tensors = {"a.base_layer.weight": torch.ones(1, 2), "a.lora_A.default.weight": tensor([[1.0, 2]])}
    tensors |= {"a.lora_B.default.weight": tensor([[3.0]]), "b.weight": torch.ones(1)}
    assert same_tensors(
        tg.merge_adapter(tensors, {"a": 2}), {"a.weight": tensor([[7.0, 13]]), "b.weight": torch.ones(1)}
    )
    rounded = tg.round_without_bias(torch.full((300, 300), 1 + 2**-9), 0)
    assert rounded.dtype == torch.bfloat16 and rounded.unique().tolist() == [1, 1 + 2**-7]
    close((rounded > 1).float().mean(), 0.25, 0.02)


def check_an_adapter(folder, model):
    adapter, lm = tg.Adapter(tg.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]), "base"), plain_model(model)
    has(adapter, source=None, stored={})
    has(adapter.settings, r=2, lora_alpha=6, base_model_name_or_path="base")
    adapter.inject(lm)
    assert tg.lora_layers(lm)[QUERY] is lm.get_submodule(QUERY)
    assert tg.lora_scales(lm) == {QUERY: 3, QUERY.replace("0", "1"): 3} and "1,024 parameters" in adapter.describe(lm)
    assert len(tg.saved_tensors(lm)) == 4 and tg.saved_shapes(lm)[f"{QUERY}.lora_A.default.weight"] == [2, 128]
    down, up = (f"{QUERY}.lora_{side}.default.weight" for side in "AB")
    generator = torch.Generator().manual_seed(tg.stable_hash(5, down))
    close(adapter.initial(down, (2, 4), 5), torch.empty(2, 4).uniform_(-0.5, 0.5, generator=generator))
    close(adapter.initial(up, (4, 2), 5), torch.zeros(4, 2))
    source = str(make_adapter(model, folder / "adapter"))
    has(adapter.read(source), r=2, lora_alpha=1, target_modules={"q_proj", "up_proj"})
    assert same_tensors(adapter.stored, load_file(f"{source}/adapter_model.safetensors"))
    begun = tg.Adapter(tg.LoraConfig(adapter=source), "base")
    close(begun.initial(up, (128, 2), 5), adapter.stored[f"base_model.model.{QUERY}.lora_B.weight"])
    with raises(tg.ConfigError, "up_proj"):
        begun.check_stored(lm)


def check_building_and_filling(model):
    config, expected = tg.ModelConfig(name=str(model)), load_file(model / "model.safetensors")
    files = tg.ModelFiles(config)
    outline = tg.build_outline(config, files, True)
    has(outline, dtype=torch.bfloat16, device=torch.device("meta"))
    assert tg.saved_shapes(outline) == {name: list(values.shape) for name, values in expected.items()}
    assert tg.can_pack(outline) and not tg.persistent_buffers(outline)
    assert list(tg.persistent_buffers(torch.nn.BatchNorm1d(1))) == [
        "running_mean",
        "running_var",
        "num_batches_tracked",
    ]
    outline.config.attn_logit_softcapping, outline.config.sliding_window = 2.0, 5
    tg.mark_sliding_windows(outline)
    assert not tg.can_pack(outline) and outline.model.layers[1].self_attn.packed_window == 5
    stored = tg.StoredFile(model / "model.safetensors")
    assert tg.StoredFile.index([stored.path]) == tg.open_checkpoint(files) == dict.fromkeys(expected, stored)
    close(stored.get_tensor("lm_head.weight"), expected["lm_head.weight"])
    close(stored.get_tensor("lm_head.weight", slice(2, 4)), expected["lm_head.weight"][2:4])
    original = torch.ones(2, requires_grad=True)
    host = tg.copy_to_host(original)
    assert host.tolist() == [1, 1] and host.data_ptr() != original.data_ptr() and not host.requires_grad


def check_a_packed_model(model):
    packed, plain, samples = packed_model(model), plain_model(model), [sample_of(), sample_of([30], index=1)]
    has(packed, packed=True, longest=256, routers={})
    pack = tg.Pack.build([samples], torch.device("cpu"))
    carrier, logprobs, _ = packed.forward(pack, lambda logprobs, span: logprobs.sum())
    close(logprobs, expected := plain_logprobs(plain, samples, 0.5))
    (carrier + expected.sum()).backward()
    close(packed.lm.get_submodule(QUERY).weight.grad, plain.get_submodule(QUERY).weight.grad, 1e-4)
    has(tg, PACK_MULTIPLE=256)


def check_replaying_routers(folder):
    packed = packed_model(make_model(folder, "qwen3-moe"), True)
    plain, sample = plain_model(folder), sample_of()
    logits = plain(tensor([sample.token_ids[:-1].tolist()]), output_router_logits=True).router_logits
    sample.experts = np.stack([layer.topk(2).indices for layer in logits], 1)
    pack = tg.Pack.build([[sample]], torch.device("cpu"))
    close(packed(pack, None)[1], plain_logprobs(plain, [sample], 0.5))
    close(packed.overruled(pack), [0, 0])
    pack.experts[-1, 1] = logits[1][-1].topk(2, largest=False).indices
    packed(pack, None)
    close(packed.overruled(pack), [0, 0.5])
    routers = tg.make_routers_replay(plain)
    assert routers == {number: layer.mlp.gate for number, layer in enumerate(plain.model.layers)}
    routers[0].replayed = tensor([[3, 1]])
    assert routers[0](torch.ones(1, 128))[2].tolist() == [[3, 1]]
    assert tg.ROUTERS["granitemoe"] == ("softmax", ("experts", "weights", "logits"))
    assert tg.ROUTERS["deepseek_v3"][0] == "sigmoid" and {"qwen3_moe", "mixtral"} <= tg.ROUTERS.keys()


def check_packed_attention():
    zeros, values, bounds = torch.zeros(1, 1, 3, 1), tensor([1.0, 3, 8]).view(1, 1, 3, 1), tensor([0, 2, 3])
    segments = {"query_bounds": bounds, "key_bounds": bounds, "key_tokens": torch.arange(3), "longest": 2}
    close(tg.packed_attention(None, zeros, zeros, values, None, **segments)[0].ravel(), [1, 2, 8])
    close(tg.packed_attention(None, zeros, zeros, values, None, **segments, sliding_window=1)[0].ravel(), [1, 3, 8])
    with patch("torch.compile", lambda function, **_: lambda values: -function(values)):  # compiling takes a minute
        assert tg.compile_for_any_length(torch.sum, 2)(values) == -12 and values._dynamo_weak_dynamic_indices == {2}


def check_gradients_by_hand():
    hidden, weight = tensor([[1.0, 2]]).bfloat16(), tensor([[3.0, 2**-9]]).bfloat16()
    close(tg.float32_product(hidden, weight.T), [[3 + 2**-8]])
    tg.float32_product(hidden, weight.T, total := torch.ones(1, 1))
    close(total, [[4 + 2**-8]])
    context = SimpleNamespace(save_for_backward=lambda *saved: setattr(context, "saved_tensors", saved))
    close(tg.Float32Product.forward(context, hidden, weight), [[3 + 2**-8]])
    close(torch.cat(tg.Float32Product.backward(context, tensor([[2.0]]))), [[6, 2**-8], [2, 4]])
    assert tg.KnownGradients.forward(context, [tensor([[1.0, 5]])], hidden) == 0
    nothing, gradient = tg.KnownGradients.backward(context, 2)
    assert nothing is None and gradient.tolist() == [[2, 10]]
    tg.Float32Product.apply(hidden.requires_grad_(), weight).backward()
    tg.KnownGradients.apply([tensor([[1.0, 0]])], hidden).backward()
    close(hidden.grad, [[4, 2**-9]])


def check_the_head():
    scores = tg.Scores(1, 2, 3, 4)
    has(scores, logprobs=1, entropies=2, untruncated=3, forced=4)
    assert list(scores) == [1, 2] and scores.for_loss(True) == {"entropies": 2, "untruncated": 3}
    assert tg.Scores(1, 2).for_loss(False) == {}
    linear, config = torch.nn.Linear(1, 3), SimpleNamespace(vocab_size=3)
    linear.weight.data, linear.bias.data = 2 * tensor([[0.5], [0.3], [0.2]]).log(), torch.zeros(3)
    head = tg.ChunkedHead(linear, config, 2.0, False, 1.0, 2, True, True)
    has(head, truncates=True, float32=True, trains_entropy=True)
    assert head.weight is linear.weight and head.bias is linear.bias and head.chunk >= 2**24 // 3
    head.chunk = 1
    carrier, logprobs, entropies, untruncated, forced = head.forward(
        torch.ones(2, 1), tensor([1, 2]), lambda logprobs, span, untruncated, **_: untruncated.sum()
    )
    close([logprobs.exp(), untruncated.exp(), forced], [[0.3 / 0.8, 0.2], [0.3, 0.2], [0, 1]])
    close(entropies, [-sum(p * math.log(p) for p in (0.5, 0.3, 0.2))] * 2)
    carrier.backward()
    close(linear.bias.grad, [-0.5, 0.2, 0.3])
    head = tg.ChunkedHead(linear, config, 2.0, False)
    close(head.score(linear.weight.data.T, tensor([1]))[0].exp(), [0.3])
    linearised = head.linearised(lambda logprobs, span: logprobs.prod(), tg.Scores(tensor([2.0, 3]), entropies))
    assert linearised(tensor([10.0]), slice(0, 1)) == 30
