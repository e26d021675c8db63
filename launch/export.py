"""Write a checkpoint's weights in Hugging Face format. Needs no GPU, and holds a few GiB at a time.

python launch/export.py runs/mine/checkpoints/step_50 models/mine-50

A checkpoint of a LoRA run gives the adapter, or with --merge a whole model.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import torch

from train_grpo import (
    _TOWER,
    Checkpoint,
    ConfigError,
    ModelConfig,
    ModelFamily,
    ModelFiles,
    RunError,
    _cast_weight,
    _under_checkpoint_names,
    _write_adapter_for,
    appearing_whole,
    build_outline,
    end_with,
    export_model,
    fill_tensor,
    identify_model,
    merge_adapter,
    open_checkpoint,
    peft_name,
    saved_tensors,
)


def read_weight(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> torch.Tensor:
    shape = torch.Size(checkpoint.facts["shapes"][name])
    return _cast_weight(checkpoint.read(f"weights/{name}", range(shape.numel())), name, dtype).view(shape)


def weights(checkpoint: Checkpoint, outline: Any) -> Iterator[tuple[str, torch.Tensor]]:
    family = ModelFamily.of(outline.config)
    for name, empty in saved_tensors(outline).items():
        yield from _under_checkpoint_names(family, outline, {name: read_weight(checkpoint, name, empty.dtype)}).items()


def merged_weights(
    base: ModelFiles,
    outline: Any,
    adapter: Mapping[str, torch.Tensor],
    scales: Mapping[str, float],
    experts: Mapping[str, tuple[str, bool]] | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """`outline` is that of the base model, without LoRA."""
    stored = open_checkpoint(base)
    adapter = {name: tensor.to(outline.dtype) for name, tensor in adapter.items()}
    for name, empty in saved_tensors(outline).items():
        tensor = torch.empty_like(empty, device="cpu")
        fill_tensor(tensor, name, outline, base, stored)
        merged = merge_adapter({name: tensor, **adapter}, scales, experts)
        yield from base._family.to_checkpoint_names(outline, merged).items()


def export_adapter(checkpoint: Checkpoint, model: ModelConfig, target: Path) -> None:
    import peft

    settings = peft.PeftConfig.from_pretrained(str(checkpoint.folder / "adapter"))
    dtype = getattr(torch, model.dtype)
    tensors = ((peft_name(name), read_weight(checkpoint, name, dtype)) for name in checkpoint.facts["shapes"])
    with appearing_whole(target) as partial:
        _write_adapter_for(ModelFiles(model), tensors, settings, partial)


def _open_base(checkpoint: Checkpoint, base: ModelConfig, need: str) -> ModelFiles:
    try:
        files = ModelFiles(base)
        if identify_model(files) != checkpoint.facts["model"]:
            raise ConfigError(f"{base.name} is not the model that {checkpoint.folder} began from.")
    except ConfigError as error:
        raise ConfigError(f"{error}\n{need} If it has moved, name it with --base.") from error
    return files


def export_merged(checkpoint: Checkpoint, base: ModelConfig, target: Path) -> None:
    files, facts = _open_base(checkpoint, base, "A merge needs that model."), checkpoint.facts
    outline = build_outline(base, files, gpu=False)
    adapter = {name: read_weight(checkpoint, name, outline.dtype) for name in facts["shapes"]}
    merged = merged_weights(files, outline, adapter, facts["lora_scales"], facts.get("lora_experts"))
    export_model(files._original.complete(merged, outline.dtype), files, outline.dtype, target)


def _export_full(checkpoint: Checkpoint, model: ModelConfig, base: ModelConfig, target: Path) -> None:
    files = ModelFiles(model)
    outline = build_outline(model, files, gpu=False)
    tensors = weights(checkpoint, outline)
    if checkpoint.facts.get("has_untrained_parts") or files._vision:
        need = "The parts that were not trained, such as a vision tower or an MTP head, come from that model."
        try:
            tensors = _open_base(checkpoint, base, need)._original.complete(tensors, outline.dtype)
        except ConfigError as error:
            if files._family.is_multimodal:
                raise
            print(f"Warning: {error}\nThe export goes on without them.")  # a text model loads all the same
    export_model(tensors, files, outline.dtype, target)


def export(
    source: Path, target: Path, dtype: str | None, trust_remote_code: bool, merge: bool = False, base: str | None = None
) -> None:
    for path in (target, target.with_name(f"{target.name}.partial")):
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise ConfigError(f"{path} exists already. Choose a new folder.")
    checkpoint = Checkpoint(source)
    checkpoint.check_files(checkpoint.checksums)
    settings = {"dtype": dtype or checkpoint.facts["dtype"], "trust_remote_code": trust_remote_code}
    settings["vision"] = {"train": any(name.startswith(_TOWER) for name in checkpoint.facts["shapes"])}
    model = ModelConfig.model_validate({"name": str(checkpoint.folder / "model")} | settings)
    original = model.model_copy(update={"name": base or checkpoint.settings["model"]["name"]})
    if "lora_scales" not in checkpoint.facts:
        _export_full(checkpoint, model, original, target)
    elif merge or base:
        export_merged(checkpoint, original, target)
    else:
        export_adapter(checkpoint, model, target)
    print(f"Saved step {checkpoint.step} to {target}")


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> None:
    """`command` is how the user starts this tool."""
    command = command or shlex.join([sys.executable, sys.argv[0]])
    text = __doc__.replace("python launch/export.py", command)
    parser = argparse.ArgumentParser(command, description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run for its latest one")
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="by default the run's")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code that came with the model")
    parser.add_argument("--merge", action="store_true", help="of a LoRA run, write the model with the adapter added")
    parser.add_argument("--base", metavar="MODEL", help="find the run's model.name here; of a LoRA run, also merge")
    options = parser.parse_args(arguments)
    try:
        target = options.folder.absolute()
        export(options.checkpoint, target, options.dtype, options.trust_remote_code, options.merge, options.base)
    except (RunError, OSError, KeyboardInterrupt) as error:
        end_with(error, sys.stderr)


if __name__ == "__main__":
    main()
