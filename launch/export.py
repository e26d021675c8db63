"""Write a checkpoint's weights in Hugging Face format. Needs no GPU, and holds a few GiB at a time.

python launch/export.py runs/mine/checkpoints/step_50 models/mine-50
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import torch

from train_grpo import (
    Checkpoint,
    ConfigError,
    ModelConfig,
    ModelFiles,
    RunError,
    build_outline,
    end_with,
    export_model,
    saved_tensors,
)


def weights(checkpoint: Checkpoint, outline: Any) -> Iterator[tuple[str, torch.Tensor]]:
    from transformers.core_model_loading import revert_weight_conversion

    for name, empty in saved_tensors(outline).items():
        whole = checkpoint.read(f"weights/{name}", range(empty.numel())).to(empty.dtype).view(empty.shape)
        yield from revert_weight_conversion(outline, {name: whole}).items()


def export(source: Path, target: Path, dtype: str | None, trust_remote_code: bool) -> None:
    for path in (target, target.with_name(f"{target.name}.partial")):
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise ConfigError(f"{path} exists already. Choose a new folder.")
    checkpoint = Checkpoint(source)
    checkpoint.check_files(checkpoint.checksums)
    settings = {"dtype": dtype or checkpoint.facts["dtype"], "trust_remote_code": trust_remote_code}
    model = ModelConfig.model_validate({"name": str(checkpoint.folder / "model")} | settings)
    files = ModelFiles(model)
    outline = build_outline(model, files, gpu=False)
    export_model(weights(checkpoint, outline), files, outline.dtype, target)
    print(f"Saved step {checkpoint.step} to {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run for its latest one")
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="by default the run's")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code that came with the model")
    options = parser.parse_args()
    try:
        export(options.checkpoint, options.folder.absolute(), options.dtype, options.trust_remote_code)
    except (RunError, OSError, KeyboardInterrupt) as error:
        end_with(error, sys.stderr)


if __name__ == "__main__":
    main()
