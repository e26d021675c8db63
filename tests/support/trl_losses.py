"""TRL's own loss and gradient for each update of recorded runs: `trl_losses.py QUEUE` (job_queue.py).

A job gives the folder of a `run`, named after its preset, and an `output` file.
TRL's settings are typed in from its documentation, not translated from ours.
"""

import sys
from pathlib import Path

import job_queue
import oracle
import torch
import yaml
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

SETTINGS = {
    "grpo": {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
    "sapo": {"loss_type": "sapo"},
    "unbiased-kl": {"loss_type": "dapo", "beta": 0.3, "use_bias_correction_kl": True, "entropy_coef": 0.05},
}


def inputs_of(batch):
    def padded(key, side="right"):
        return pad_sequence([torch.as_tensor(sample[key]) for sample in batch], batch_first=True, padding_side=side)

    for sample in batch:
        sample |= {f"{part}_mask": [1] * len(sample[f"{part}_ids"]) for part in ("prompt", "completion")}
    inputs = {key: padded(key, "left") for key in ("prompt_ids", "prompt_mask")}
    inputs |= {key: padded(key) for key in ("completion_ids", "completion_mask")}
    return inputs | {
        "advantages": torch.tensor([sample["expected_advantage"] for sample in batch]),
        "old_per_token_logps": padded("old"),
        "old_logps": padded("old").sum(1),
        "ref_per_token_logps": padded("reference"),
        "num_items_in_batch": inputs["completion_mask"].sum(),
    }


def losses_of(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    name, generation = config["model"]["name"], config["generation"]
    settings, trainer = (RLOOConfig, RLOOTrainer) if folder.name == "rloo" else (GRPOConfig, GRPOTrainer)
    common = {"temperature": generation["temperature"], "max_completion_length": generation["max_new_tokens"]}
    common |= {"beta": 0.0, "bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"}
    peer = trainer(
        oracle.load_model(name), reward_funcs=lambda **_: [], train_dataset=Dataset.from_dict({"prompt": ["?"] * 8}),
        args=settings(str(folder / "trl"), **common | SETTINGS[folder.name]),
        processing_class=AutoTokenizer.from_pretrained(name),
    )  # fmt: skip
    peer.model.eval()
    for update, seen in oracle.replay(folder):
        peer.model.load_state_dict(seen["weights"])
        peer.model.zero_grad()
        (loss := peer.compute_loss(peer.model, inputs_of(update.batch))).backward()
        gradient = {key: parameter.grad.clone() for key, parameter in peer.model.named_parameters()}
        yield {"step": update.step, "loss": loss.item(), "gradient": gradient}


if __name__ == "__main__":
    for job in job_queue.follow(sys.argv[1]):
        torch.save(list(losses_of(Path(job["run"]))), job["output"])
