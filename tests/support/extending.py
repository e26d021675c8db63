"""One step of a script with further loss terms, against plain transformers: `extending.py FOLDER MODEL`.

FOLDER holds base.yaml, and a copy of the script to which the example of docs/contributing.md was added.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

FOLDER, MODEL = Path(sys.argv[1]), sys.argv[2]
sys.path.insert(0, str(FOLDER))
import train_grpo  # noqa: E402, I001 (before the helpers, which would import the checkout's)
import oracle  # noqa: E402
from driver import forget_vllm_groups  # noqa: E402
from racing import whole_gradient  # noqa: E402


@train_grpo._loss_term("weighted_by_stream", "A test of streams.")
def weighted_by_stream(inputs):
    return inputs.stream("weight") * inputs.logprobs


@train_grpo._loss_term("squared_sum", "A test of a term that combines tokens.", whole_sequences=True)
def squared_sum(inputs):
    return train_grpo.over_sequences(inputs.logprobs, inputs.sequences, True).square()


def token_weights(sample):
    """Only every other sample has the stream."""
    return np.cos(sample.token_ids).astype(np.float32) if sample.index % 2 else None


def in_two_sequences(sample):
    """The second has all of the first as its prompt, so that the two have the gradient of the whole."""
    cut = len(sample.token_ids) - sample.length // 2
    first = sample._copy(**{name: values[:cut] for name, values in sample.streams.items()})
    first.token_ids = sample.token_ids[:cut]
    second = sample._copy(loss_mask=sample.loss_mask & (np.arange(len(sample.token_ids)) >= cut))
    second.prompt, second.part = replace(sample.prompt, token_ids=first.token_ids), 1
    second.outcome = train_grpo._Outcome()
    return [first, second] if second.length else [first]


class Extended(train_grpo.Trainer):
    splits = False

    def fill_batch(self, step):
        self.whole, metrics = super().fill_batch(step)
        for sample in self.whole:
            if token_weights(sample) is not None:
                sample.streams["weight"] = token_weights(sample)
        self.trained = [part for s in self.whole for part in in_two_sequences(s)] if self.splits else self.whole
        return self.trained, metrics


def expected_gradient(samples, config):
    model, weights = oracle.load_model(MODEL), config.loss
    for group in train_grpo.by_group(samples):
        rewards = torch.tensor([sample.reward for sample in group], dtype=torch.float64)
        for sample, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            tokens, mask = torch.tensor(sample.token_ids).long(), torch.tensor(sample.loss_mask[1:])
            logits = model(tokens[None, :-1]).logits[0] / config.generation.temperature
            logprobs = logits.log_softmax(1).gather(1, tokens[1:, None])[mask, 0]
            loss = -(advantage + weights.positive_nll * (advantage > 0)) * logprobs.sum()
            loss = loss + weights.squared_sum * len(logprobs) * logprobs.mean().square()
            if token_weights(sample) is not None:
                loss = loss + weights.weighted_by_stream * torch.tensor(token_weights(sample)[1:])[mask] @ logprobs
            (loss / sum(other.length for other in samples)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def run(name, *overrides, splits=False):
    settings = [f"model.name={MODEL}", f"output_dir={FOLDER / name}", "logger.verbose=true", *overrides]
    config = train_grpo.load_config(FOLDER / "base.yaml", settings)
    trainer, gradients = Extended(config, train_grpo.Run(config)), []
    step, trainer.splits = trainer.policy.step, splits
    trainer.policy.step = lambda lr: gradients.append(whole_gradient(trainer.policy)) or step(lr)
    trainer.sync()
    metrics = trainer.step(1)
    gap = oracle.relative_error(gradients[0], expected_gradient(trainer.whole, config))
    facts = {
        "gap": gap,
        "metrics": metrics,
        "sequences": len(trainer.trained),
        "multi-step": bool(trainer.engine.bursts),
    }
    forget_vllm_groups()
    return facts


def after_the_export():
    """The syncs of a sleeping engine after training, and after it has been used again. Also what the run said."""
    settings = [f"model.name={MODEL}", f"output_dir={FOLDER / 'lazy'}", "logger.verbose=true", "vllm.sleep=true"]
    config = train_grpo.load_config(FOLDER / "base.yaml", [*settings, "grpo.max_num_steps=1"])
    trainer = train_grpo.Trainer(config, train_grpo.Run(config))
    trainer.run.export = print
    with patch.object(trainer.engine, "sync", wraps=trainer.engine.sync) as sync:
        trainer.train()
        facts = {"syncs": [sync.call_count], "asleep": trainer.engine.asleep}
        for _ in range(2):
            trainer.roll_out({0: trainer.prompts[0]}, 2, trainer.sampling, 0, 1)
            facts["syncs"].append(sync.call_count)
    forget_vllm_groups()
    return facts | {"said": (FOLDER / "lazy/logs/console.log").read_text()}


def main():
    assert Path(train_grpo.__file__).parent == FOLDER
    train_grpo.HEAD_CHUNK_LOGITS = 300 * 16 * 20  # so that chunks cut through samples
    tied = f"rewards={Path(__file__).parent}/example_rewards.py:constant"
    results = {
        "example": run("example", "loss.positive_nll=0.7"),
        "tied": run("tied", tied, "loss.weighted_by_stream=0.5", "loss.squared_sum=0.1"),
        "split": run("split", "loss.weighted_by_stream=0.5", splits=True),
        "lazy": after_the_export(),
    }
    train_grpo._installed_versions = lambda: {"vllm": "9.0", "deepspeed": "9.0"}
    results["untested"] = run("untested")
    (FOLDER / "results.json").write_text(json.dumps(results | {"help": train_grpo.config_help()}))


if __name__ == "__main__":
    main()
