"""The gradient of one pack in the trainer's model, beside that of plain transformers a sample at a time."""

import oracle
import torch
from samples import make_group

import train_grpo

# Shared prompts, one shorter than a convolution, a lone sample, and sequences that span several chunks of a scan.
LENGTHS = [(30, [1, 150, 9]), (2, [5, 3]), (40, [200]), (7, [2, 20]), (9, [2, 3] * 12)]
SMALL_TENSORS = ("sinks", "A_log", "dt_bias", ".D", "conv1d.weight")  # whose error would not show in the whole


def make_pack(device, lengths=LENGTHS, multiple=64):
    return train_grpo.Pack.build([make_group(n, *group) for n, group in enumerate(lengths)], device, multiple)


def packed_model(folder, device, dtype, compiled=False):
    files = train_grpo.ModelFiles(train_grpo.ModelConfig(name=str(folder)))
    lm, stored = train_grpo.build_model(files, dtype, "packed").eval(), train_grpo.open_checkpoint(files)
    assert train_grpo.can_pack(lm)
    for name, tensor in train_grpo.saved_tensors(lm).items():
        train_grpo.fill_tensor(tensor.data, name, lm, files, stored)
    lm.set_output_embeddings(train_grpo.ChunkedHead(lm.get_output_embeddings(), files.config, 1.0, compiled=False))
    for layer in train_grpo.decoder_layers(lm) if compiled else []:
        layer.forward = train_grpo.compile_for_any_length(layer.forward, 1)
    return train_grpo.PackedModel(lm, True, 1 << 14).to(device)


def gradient_of(model):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def packed_gradient(model, pack):
    model.zero_grad()
    model(pack, lambda logprobs, span, **_: (logprobs * pack.advantages[span]).sum())[0].backward()
    return gradient_of(model.lm)


def plain_gradient(folder, pack):
    model = oracle.load_model(folder).to(pack.token_ids.device)
    for sample in pack.samples:
        ids, start = torch.from_numpy(sample.token_ids).to(model.device), len(sample.prompt.token_ids)
        logprobs = model(ids[None], use_cache=False).logits[0, start - 1 : -1].log_softmax(1)
        (sample.advantage * logprobs.gather(1, ids[start:, None]).sum()).backward()
    return gradient_of(model)


def without_bounds(model):
    """A fault: the convolutions and recurrences take the whole pack for one sequence."""
    model._family = train_grpo.replace(model._family, pack_inputs=None)
    return model


def without_attention_bounds(pack):
    """A fault: the whole pack is one segment. Positions still begin anew."""
    tokens = len(pack.token_ids)
    bounds = pack.query_bounds[[0, -1]]
    return train_grpo.replace(
        pack, query_bounds=bounds, key_bounds=bounds, key_tokens=torch.arange(tokens, device=bounds.device)
    )


def gaps_of_small_tensors(actual, expected):
    names = [name for name in expected if name.endswith(SMALL_TENSORS)]
    return {name: oracle.relative_error({name: actual[name]}, {name: expected[name]}) for name in names}
