"""Train a tiny random checkpoint of each family that both transformers and vLLM know, for two steps on the CPU.

python tests/sweep/sweep.py                # all, and rewrite the table in docs/models.md
python tests/sweep/sweep.py llama mamba    # only these model types, and print why any fails
"""

import contextlib
import io
import os
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR", OMP_NUM_THREADS="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TRANSFORMERS_VERBOSITY="error")
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
import oracle
import torch
import transformers
from launching import ROOT, base_config, torchrun, trainings
from published import CONFIGS, make_published, write_checkpoint
from tiny import make_tokenizer, read_jsonl
from tiny_configs import tiny_config
from transformers.models.auto import modeling_auto
from vision_models import CONFIGS as VISION_CONFIGS

import train_grpo

PAGE = ROOT / "docs/models.md"
FAST, PLAIN, REFUSED, UNCONFIRMED = "Trains fast", "Trains on the plain path", "Refused", "Not confirmed"
LARGEST = 50_000_000  # parameters


def shared_families():
    """By model type, its architecture."""
    from vllm import ModelRegistry

    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    known = ModelRegistry.get_supported_archs()
    return {
        model_type: architecture
        for model_type, architecture in sorted(names.items())
        if architecture in known and getattr(transformers, architecture).config_class.model_type == model_type
    }


def config_of(model_type, architecture):
    """In the published layout, where the tests have one."""
    for name, config in [*CONFIGS.items(), *VISION_CONFIGS.items()]:
        if config["model_type"] == model_type:
            return name, config
    return model_type, tiny_config(model_type, architecture)


def logits_on_text(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(5, 25)[None]).logits


def examine(model_type, architecture, jobs, launch, base):
    """The outcome, and the reason for a refusal. A failure raises."""
    folder = launch.folder / f"model-{model_type}"
    transformers.AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    config = train_grpo.load_config(base, [f"model.name={folder}"])
    try:
        train_grpo.ModelFiles(config.model)
    except train_grpo.ConfigError as error:
        return REFUSED, re.search(r"not supported, since (.*?)\.( docs/.*)?$", str(error))[1]
    name, tiny = config_of(model_type, architecture)
    write_checkpoint(folder, tiny, {})
    with contextlib.redirect_stdout(io.StringIO()):
        train_grpo.dry_run(config, 1, 80)
    with torch.device("meta"):
        outline = getattr(transformers, architecture)._from_config(transformers.AutoConfig.from_pretrained(folder))
    assert outline.num_parameters() < LARGEST, "its config is not tiny"
    make_published(folder, name, tiny)
    if "text_config" in tiny:  # on text, the whole model must be its language model
        whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        expected = logits_on_text(oracle.load_model(folder))  # first, since it also turns off fla for `whole`
        torch.testing.assert_close(logits_on_text(whole), expected, atol=1e-3, rtol=0)
    jobs[model_type] = [f"model.name={folder}", "grpo.max_num_steps=2"]
    run = launch[model_type]
    mismatch = max(line["train/token_mult_prob_error"] for line in read_jsonl(run / "metrics.jsonl"))
    gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(run)]
    assert mismatch < 1.001 and len(gaps) == 2 and max(gaps) < 2e-4, f"error {mismatch:.4f}, gradient gaps {gaps}"
    outline = train_grpo.build_outline(config.model, train_grpo.ModelFiles(config.model), gpu=False)
    return FAST if train_grpo.can_pack(outline) else PLAIN, ""


def last_error(text):
    lines = [line.removeprefix("[rank0]: ") for line in text.splitlines()]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception|Disagreement)\b", line)]
    own = [line for line in errors if "ChildFailed" not in line and "The job" not in line]
    return (own or errors or ["it crashed"])[-1][:200]


def table(outcomes):
    rows = defaultdict(list)
    for model_type, (outcome, reason) in outcomes.items():
        rows[outcome, reason if outcome == REFUSED else ""].append(f"`{model_type}`")
    lines = ["| Outcome | `model_type` in `config.json` |", "| --- | --- |"]
    for outcome, reason in sorted(rows, key=lambda row: ([FAST, PLAIN, UNCONFIRMED, REFUSED].index(row[0]), row[1])):
        names = rows[outcome, reason]
        title = f"{outcome}: {reason}" if reason else f"{outcome} ({len(names)})"
        lines.append(f"| {title} | {', '.join(names)} |")
    return "\n".join(lines)


def main(chosen):
    outcomes, jobs = {}, {}
    with tempfile.TemporaryDirectory() as temporary, trainings(torchrun(1), Path(temporary), jobs) as launch:
        base = base_config(launch.folder)
        for model_type, architecture in shared_families().items():
            if chosen and model_type not in chosen:
                continue
            try:
                outcomes[model_type] = examine(model_type, architecture, jobs, launch, base)
            except Exception:
                details = launch.failures.get(model_type) or traceback.format_exc()
                outcomes[model_type] = UNCONFIRMED, last_error(details)
                if chosen:
                    print(details, file=sys.stderr)
            print(model_type, *outcomes[model_type], sep=" | ", flush=True)
    if not chosen:
        PAGE.write_text(re.sub(r"(?m)^\| Outcome \|.*(\n\|.*)*", lambda _: table(outcomes), PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
