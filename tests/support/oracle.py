"""GRPO the slow way: padded, in one process, with plain transformers. It shares no code with the trainer."""

import copy
import inspect
import itertools
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import vision_oracle
import yaml
from published import UNQUANTISED
from tiny import read_jsonl
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    DynamicCache,
)


@dataclass
class Update:
    step: int
    loss: float
    gradient: dict
    entropy: float
    clip_fraction: float
    batch: list  # its samples, each with `prompt_ids`, `expected_advantage`, and the logprobs `old` and `reference`


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def without_fla(model):
    """transformers would call the kernels that the trainer does, and on a CPU too, where they fail."""
    functions = vars(sys.modules[type(model).__module__])
    for name, function in list(functions.items()):
        if inspect.isfunction(function) and function.__code__.co_filename.endswith("hub_kernels.py"):
            functions[name] = inspect.unwrap(function)


class BodyAndHead(torch.nn.Module):
    """For Qwen's vision-language models, whose language model has no class with a head."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, *inputs, **options):
        return SimpleNamespace(logits=self.lm_head(self.model(*inputs, **options).last_hidden_state))


def language_model(folder):
    """Of a multimodal checkpoint, transformers loads the whole model. A quantised one comes with its exact values."""
    folder = Path(folder, UNQUANTISED) if Path(folder, UNQUANTISED).is_dir() else folder
    config, options = AutoConfig.from_pretrained(folder), {"dtype": torch.float32, "attn_implementation": "eager"}
    if config.get_text_config() is config:
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
    else:
        whole = AutoModelForImageTextToText.from_pretrained(folder, **options)
        text = config.get_text_config()
        has_class = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING
        model = AutoModelForCausalLM.from_config(text, **options) if has_class else BodyAndHead(text)
        body = whole.get_decoder()
        model.model, model.lm_head = getattr(body, "model", body), whole.get_output_embeddings()
    without_fla(model)
    for module in model.modules():
        if hasattr(module, "time_step_limit"):  # transformers' Nemotron-H ignores the one in its config
            module.time_step_limit = getattr(config, "time_step_limit", module.time_step_limit)
    return model.eval()


def load_model(folder, weights=None, lora=None, vision=None):
    """`lora` is a run's `model.lora`, and `vision` its `model.vision` if it has images."""
    model = vision_oracle.WholeModel(folder, vision) if vision else language_model(folder)
    without_fla(model.model if vision else model)
    if lora:
        import peft

        keys = ("r", "lora_alpha", "target_modules", "target_parameters", "use_rslora")
        given = {key: lora[key] for key in keys if lora.get(key)}
        settings = peft.LoraConfig(**{"target_modules": "all-linear"} | given)
        model = peft.get_peft_model(model, settings).base_model.model
    with torch.no_grad():
        for name, parameter in trained(model).items() if weights else []:
            parameter.copy_(weights[name])
    return model


def own_tokens(sample):
    """Of a dialogue, those that the model wrote."""
    mask = sample.get("completion_mask", [1] * len(sample["completion_ids"]))
    return [token for token, is_own in zip(sample["completion_ids"], mask, strict=True) if is_own]


@torch.no_grad()
def in_fp8(model):
    """A copy whose linear layers are rounded to FP8, with one scale for each matrix that vLLM fuses."""
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        a, m = layer.self_attn, layer.mlp
        for fused in ([a.q_proj, a.k_proj, a.v_proj], [a.o_proj], [m.gate_proj, m.up_proj], [m.down_proj]):
            scale = max(linear.weight.abs().max() for linear in fused) / 448
            for linear in fused:
                linear.weight.copy_((linear.weight / scale).to(torch.float8_e4m3fn).float() * scale)
    return model


def distributions(model, samples, temperature):
    """Log-probabilities over the vocabulary at every token that the model wrote, and those of these tokens."""
    rows = [torch.tensor(sample["prompt_ids"] + sample["completion_ids"]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    position = torch.arange(ids.shape[1])
    real = position < torch.tensor([len(row) for row in rows])[:, None]
    completion = real & (position >= torch.tensor([len(sample["prompt_ids"]) for sample in samples])[:, None])
    for row, sample in zip(completion, samples, strict=True):
        if mask := sample.get("completion_mask"):
            row[len(sample["prompt_ids"]) :][: len(mask)] = torch.tensor(mask).bool()
    if isinstance(model, vision_oracle.WholeModel):
        logits = model.logits(rows, samples)
    else:
        logits = model(ids, attention_mask=real.long()).logits
    logprobs = (logits[:, :-1] / temperature).log_softmax(-1)[completion[:, 1:]]
    return logprobs, logprobs.gather(1, ids[completion][:, None])[:, 0]


@torch.no_grad()
def teachers_logprobs(teacher, samples, temperature):
    """By sample. An id beyond the teacher's embedding is read as 0, and is impossible."""
    size, logprobs = teacher.config.vocab_size, []
    for sample in samples:
        known = sample | {"completion_ids": [token * (token < size) for token in sample["completion_ids"]]}
        is_known = torch.tensor(own_tokens(sample)) < size
        logprobs.append(torch.where(is_known, distributions(teacher, [known], temperature)[1], -torch.inf))
    return logprobs


def on_a_kept_cache(models, sample, versions, readings, temperature):
    """The logprobs of a sample whose KV cache outlives the weights, and begins anew at the lengths in `readings`."""
    ids, start = torch.tensor(sample["prompt_ids"] + sample["completion_ids"]), len(sample["prompt_ids"])
    mask = sample.get("completion_mask", [1] * len(sample["completion_ids"]))
    drawn, logprobs = zip(itertools.compress(range(start, len(ids)), mask), versions, strict=True), []
    for _, request in itertools.groupby(drawn, lambda token: sum(length <= token[0] for length in readings)):
        cache, read = DynamicCache(), 0
        for version, tokens in itertools.groupby(request, lambda token: token[1]):
            at = torch.tensor([position for position, _ in tokens])
            logits = models[version](ids[None, read : at[-1]], past_key_values=cache, use_cache=True).logits[0]
            logprobs.append((logits[at - 1 - read] / temperature).log_softmax(1).gather(1, ids[at, None])[:, 0])
            read = at[-1]
    return torch.cat(logprobs)


def truncated(everything, token_ids, top_p, top_k):
    """The drawn tokens' logprobs within the kept set, which is made to hold them."""
    logprobs = []
    for row, token in zip(everything, token_ids, strict=True):
        ranked = sorted(enumerate(row.exp().tolist()), key=lambda pair: -pair[1])[:top_k]
        kept, mass, whole = {token}, 0, sum(probability for _, probability in ranked)
        for candidate, probability in ranked:
            if top_p == 1 or mass < top_p * whole:
                kept.add(candidate)
            mass += probability
        logprobs.append(row[token] - row[sorted(kept)].logsumexp(0))
    return torch.stack(logprobs)


def read_rollout(folder, step, tokenizer, config, tools=None):
    grpo, longest = config["grpo"], config["generation"]["max_new_tokens"]
    samples = [s for s in read_jsonl(folder / "samples" / f"step_{step}.jsonl") if not s.get("dropped")]
    episodes = [sample for sample in samples if not sample.get("part")]  # an agent's may have further sequences
    for number, sample in enumerate(episodes):
        sample["index"] = number % grpo["num_generations_per_prompt"]
    scored = [sample for sample in episodes if sample["reward"] is not None]
    cache, factor = grpo["reward_shaping"].values()
    cache *= longest if cache < 1 else 1
    for sample in scored:
        chat = sample["prompt"]
        chat = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        shown = tools.get(sample["source"]) if isinstance(tools, dict) else tools
        shown = shown(sample) if callable(shown) else shown
        if "prompt_ids" not in sample and vision_oracle.settings(config):
            sample["prompt_ids"] = vision_oracle.prompt_ids(config, chat, sample.get("images", []))
        if "prompt_ids" not in sample:
            options = {"add_generation_prompt": True, "return_dict": False}
            sample["prompt_ids"] = tokenizer.apply_chat_template(chat, shown, **options)
        sample["total"] = sum(score for name, score in sample["rewards"].items() if name != "overlong_penalty")
        if cache and len(sample["completion_ids"]) > longest - cache:
            sample["total"] += factor * ((longest - cache) - len(sample["completion_ids"])) / cache
    for sample in scored:
        group = [other for other in scored if other["group"] == sample["group"]]
        peers = [other for other in group if other is not sample] if grpo["use_leave_one_out_baseline"] else group
        advantage = sample["total"] - statistics.mean(other["total"] for other in peers or group)
        if abs(advantage) < 1e-9:
            advantage = 0.0
        elif among := {"group": group, "batch": scored, "none": None}[grpo["normalize_rewards"]]:
            advantage /= statistics.stdev(other["total"] for other in among) + 1e-6
        sample["expected_advantage"] = advantage
    for earlier, sample in itertools.pairwise(samples):
        if sample.get("part"):
            sample |= {key: earlier.get(key) for key in ("index", "expected_advantage")}
    return samples


def pooled(log_ratio, level):
    return {False: log_ratio, True: log_ratio.mean(), "product": log_ratio.sum()}[level].exp().expand_as(log_ratio)


def sample_losses(loss, advantage, new, old, sampled, whole, reference, entropy):
    """One sample's loss for each token, and where it was clipped. `whole` is `new` without top-p and top-k."""
    ratio = pooled(new - old, loss["sequence_level_importance_ratios"])
    bounded = ratio.clamp(1 - loss["ratio_clip_min"], 1 + loss["ratio_clip_max"])
    if loss["use_cispo"]:
        gain, clipped = bounded.detach() * advantage * new, bounded != ratio
    else:
        gain = torch.minimum(ratio * advantage, bounded * advantage)
        if loss["ratio_clip_c"] and advantage < 0:
            gain = torch.maximum(gain, torch.tensor(loss["ratio_clip_c"] * advantage))
        clipped = gain != ratio * advantage
    weight = 1
    if loss["use_importance_sampling_correction"]:
        weight = pooled(old - sampled, loss["sequence_level_correction"])
        low, high = loss["truncated_importance_sampling_ratio_min"], loss["truncated_importance_sampling_ratio"]
        masks = loss["truncated_importance_sampling_type"] == "mask"
        weight = weight * ((low <= weight) & (weight <= high)) if masks else weight.clamp(low, high)
    away, kind = whole - reference, loss["reference_policy_kl_type"]
    kl = {"k1": away, "k2": away**2 / 2, "k3": (-away).exp() + away - 1}[kind]
    if loss["use_on_policy_kl_approximation"]:
        kl = kl * weight * ((new.detach() if kind == "k2" else new) - old).exp()
    losses = loss["reference_policy_kl_penalty"] * kl - weight * gain - loss["entropy_bonus"] * entropy
    trusted = (old - sampled).abs().exp().mean() <= (loss["seq_logprob_error_threshold"] or float("inf"))
    return losses * trusted, clipped


def replay(folder, tools=None, lora=None):
    """Yield what each optimizer step of a recorded run should have seen, beside what it did see.

    `tools` may be by the name of a source, or a function of the sample. `lora` changes the run's model.lora, for a
    family in which all-linear does not mean what it does in peft.
    """
    config = yaml.safe_load((folder / "config.yaml").read_text())
    name, grpo, loss, generation = config["model"]["name"], config["grpo"], config["loss"], config["generation"]
    vision = vision_oracle.settings(config)
    tokenizer, original = AutoTokenizer.from_pretrained(name), load_model(name, vision=vision)
    lora = config["model"]["lora"] and config["model"]["lora"] | (lora or {})
    recorded, trains_all = (
        torch.load(folder / "updates.pt"),
        loss["reference_policy_kl_penalty"] + loss["entropy_bonus"],
    )
    distillation = config.get("distillation", {})
    teacher = distillation.get("teacher") and load_model(distillation["teacher"])
    trains_all = trains_all or bool(teacher)

    versions = json.loads((folder / "versions.json").read_text())
    by_version = [load_model(name, seen["weights"], lora, vision) for seen in recorded] if versions else []

    def as_drawn(batch):
        """With carry-over: each token's logprob under the weights that drew it."""
        names = [f"{sample['group']}.{sample['index']}" for sample in batch]
        if readings := json.loads((folder / "readings.json").read_text()):
            return [
                on_a_kept_cache(by_version, sample, versions[name], readings[name], generation["temperature"])
                for sample, name in zip(batch, names, strict=True)
            ]
        every, drawn_by = [score(model, batch)[0] for model in by_version], [versions[name] for name in names]
        return [torch.stack([every[v][n][t] for t, v in enumerate(tokens)]) for n, tokens in enumerate(drawn_by)]

    def score(model, batch):
        """By sample: logprobs as sampled, logprobs over the whole vocabulary, and entropies."""
        everything, whole = distributions(model, batch, generation["temperature"])
        token_ids, kept = [token for sample in batch for token in own_tokens(sample)], whole
        if generation["top_p"] < 1 or generation["top_k"]:
            kept = truncated(everything, token_ids, generation["top_p"], generation["top_k"])
        lengths = [len(own_tokens(sample)) for sample in batch]
        return [values.split(lengths) for values in (kept, whole, -(everything.exp() * everything).sum(1))]

    for step in range(1, grpo["max_num_steps"] + 1):
        rollout, sampler = read_rollout(folder, step, tokenizer, config, tools), None
        size = grpo["train_global_batch_size"] or len(rollout) or 1
        for start in [*range(0, len(rollout), size)] * grpo["num_epochs"]:
            batch = [sample for sample in rollout[start : start + size] if sample["reward"] is not None]
            batch = [s for s in batch if s["finish_reason"] == "stop" or not grpo["overlong_filtering"]]
            if not any(trains_all or sample["expected_advantage"] for sample in batch):
                continue
            seen = recorded.pop(0)
            model = load_model(name, seen["weights"], lora, vision)
            sampler = sampler or model
            new, whole, entropies = score(model, batch)
            with torch.no_grad():
                previous, reference = score(sampler, batch)[0], score(original, batch)[1]
                sampled = as_drawn(batch) if versions else previous
                sampled = score(in_fp8(sampler), batch)[0] if config["vllm"]["quantization"] else sampled
                taught = teacher and teachers_logprobs(teacher, batch, generation["temperature"])
            total, trained_entropies, clips = 0, [], []
            for n, sample in enumerate(batch):
                old = new[n].detach() if loss["force_on_policy_ratio"] else previous[n]
                sample |= {"old": old, "reference": reference[n]}
                advantage = sample["expected_advantage"]
                if teacher:
                    sample["teacher_gap"] = (taught[n] - old).clamp(-20, 20)
                    advantage = advantage + distillation["weight"] * sample["teacher_gap"]
                losses, clipped = sample_losses(
                    loss, advantage, new[n], old, sampled[n], whole[n], reference[n], entropies[n]
                )
                episode = [(other["group"], other["index"]) == (sample["group"], sample["index"]) for other in batch]
                episodes = sum(not other.get("part") for other in batch)
                total += {
                    "token": losses.sum() / sum(map(len, new)),
                    "sequence": losses.sum() / sum(map(len, itertools.compress(new, episode))) / episodes,
                    "constant": losses.sum() / episodes / generation["max_new_tokens"],
                }[loss["normalization"]]
                if trains_all or advantage:
                    trained_entropies.append(entropies[n])
                    clips.append(clipped.float())
            total.backward()
            gradient = {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in trained(model).items()}
            entropy, clipped = (torch.cat(values).mean().item() for values in (trained_entropies, clips))
            yield Update(step, total.item(), gradient, entropy, clipped, batch), seen
    assert not recorded, "the trainer made more optimizer steps than the oracle"


def gradients_in_small_batches(folder, device):
    """For each step of an on-policy run on the default loss, whose weights never moved. It suits a large model."""
    config = yaml.safe_load((folder / "config.yaml").read_text())
    name, temperature = config["model"]["name"], config["generation"]["temperature"]
    tokenizer, model = AutoTokenizer.from_pretrained(name), load_model(name).to(device)
    for step in range(1, config["grpo"]["max_num_steps"] + 1):
        samples = read_rollout(folder, step, tokenizer, config)
        tokens = sum(len(sample["completion_ids"]) for sample in samples)
        model.zero_grad()
        samples.sort(key=lambda sample: -len(sample["completion_ids"]))  # so that freed memory fits the next batch
        for start in range(0, len(samples), 4):
            batch = samples[start : start + 4]
            rows = [torch.tensor(sample["prompt_ids"] + sample["completion_ids"]) for sample in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)  # no token attends to later ones
            loss = 0
            for sample, row, hidden in zip(batch, ids, model.model(ids).last_hidden_state, strict=True):
                first = len(sample["prompt_ids"])
                end = first + len(sample["completion_ids"])
                logits = model.lm_head(hidden[first - 1 : end - 1]) / temperature
                surprise = torch.nn.functional.cross_entropy(logits, row[first:end], reduction="sum")
                loss += sample["expected_advantage"] * surprise / tokens
            loss.backward()
        yield {key: parameter.grad for key, parameter in trained(model).items()}


def flatten(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    squares = [
        [
            (actual[name].to(tensor.device).flatten().double() - tensor.flatten()).square().sum(),
            tensor.double().square().sum(),
        ]
        for name, tensor in expected.items()
    ]
    error, size = torch.tensor(squares).sum(0).sqrt()
    return (error / size).item()
