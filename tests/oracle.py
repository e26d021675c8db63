"""GRPO the slow way: padded, in one process, with plain transformers. It shares no code with the trainer."""

import statistics
from dataclasses import dataclass

import torch
import yaml
from tiny import read_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer


@dataclass
class Update:
    step: int
    loss: float
    gradient: dict
    entropy: float
    clip_fraction: float


def load_model(folder, weights=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters() if weights else []:
            parameter.copy_(weights[name])
    return model


def distributions(model, samples, temperature):
    """Log-probabilities over the vocabulary for every completion token, in order, and those of the tokens drawn."""
    rows = [torch.tensor(sample["prompt_ids"] + sample["completion_ids"]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    position = torch.arange(ids.shape[1])
    real = position < torch.tensor([len(row) for row in rows])[:, None]
    completion = real & (position >= torch.tensor([len(sample["prompt_ids"]) for sample in samples])[:, None])
    logprobs = (model(ids, attention_mask=real.long()).logits[:, :-1] / temperature).log_softmax(-1)[completion[:, 1:]]
    return logprobs, logprobs.gather(1, ids[completion][:, None])[:, 0]


def read_rollout(folder, step, tokenizer, group_size):
    samples = read_jsonl(folder / "samples" / f"step_{step}.jsonl")
    for start in range(0, len(samples), group_size):
        scored = [sample for sample in samples[start : start + group_size] if sample["reward"] is not None]
        rewards = [sample["reward"] for sample in scored]
        for sample in scored:
            chat = [{"role": "user", "content": sample["prompt"]}]
            sample["prompt_ids"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            centred = sample["reward"] - statistics.mean(rewards)
            sample["expected_advantage"] = centred / (statistics.stdev(rewards) + 1e-6) if abs(centred) > 1e-9 else 0.0
    return samples


def replay(folder):
    """Yield what each optimizer step of a recorded run should have seen, beside what it did see."""
    config = yaml.safe_load((folder / "config.yaml").read_text())
    name, grpo, loss = config["model"]["name"], config["grpo"], config["loss"]
    temperature, penalty = config["generation"]["temperature"], loss["reference_policy_kl_penalty"]
    tokenizer, original, recorded = (
        AutoTokenizer.from_pretrained(name),
        load_model(name),
        torch.load(folder / "updates.pt"),
    )
    for step in range(1, grpo["max_num_steps"] + 1):
        rollout = read_rollout(folder, step, tokenizer, grpo["num_generations_per_prompt"])
        size, sampler = grpo["train_global_batch_size"] or len(rollout), None
        for start in [*range(0, len(rollout), size)] * grpo["num_epochs"]:
            batch = [sample for sample in rollout[start : start + size] if sample["reward"] is not None]
            advantages = torch.tensor([s["expected_advantage"] for s in batch for _ in s["completion_ids"]])
            if not batch or not (penalty or advantages.any()):
                continue
            seen = recorded.pop(0)
            model = load_model(name, seen["weights"])
            sampler = sampler or model
            everything, new = distributions(model, batch, temperature)
            with torch.no_grad():
                sampled, reference = (distributions(m, batch, temperature)[1] for m in (sampler, original))
            old = new.detach() if loss["force_on_policy_ratio"] else sampled
            ratio = (new - old).exp()
            bounded = ratio.clamp(1 - loss["ratio_clip_min"], 1 + loss["ratio_clip_max"])
            gain = torch.minimum(ratio * advantages, bounded * advantages)
            if loss["use_importance_sampling_correction"]:
                gain = gain * (old - sampled).exp().clamp(max=loss["truncated_importance_sampling_ratio"])
            total = (penalty * ((reference - new).exp() - (reference - new) - 1) - gain).mean()
            total.backward()
            trained = (advantages != 0) | bool(penalty)
            entropy = -(everything.exp() * everything).sum(1)[trained].mean().item()
            clipped = (bounded * advantages < ratio * advantages)[trained].float().mean().item()
            gradient = {key: parameter.grad for key, parameter in model.named_parameters()}
            yield Update(step, total.item(), gradient, entropy, clipped), seen
    assert not recorded, "the trainer made more optimizer steps than the oracle"


def flatten(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def relative_error(actual, expected):
    return ((flatten(actual) - flatten(expected)).norm() / flatten(expected).norm()).item()
