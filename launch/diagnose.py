"""Find why trainer and engine give different logprobs. Exits with 0 if all is well, and with 3 on a fault.

    python launch/diagnose.py runs/mine/mismatch/step_7.jsonl     # the samples that the guard saved
    python launch/diagnose.py runs/mine                           # a run at its latest checkpoint, or a checkpoint
    python launch/diagnose.py --config run.yaml [key.path=value ...]

With tensor, pipeline or expert parallelism, start it on as many ranks as an engine has:

    torchrun --nproc-per-node 2 --no-python python launch/diagnose.py runs/mine

It writes to OUTPUT_DIR/diagnosis/, and changes nothing else.
"""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import torch.distributed as dist

import train_grpo
from diagnosis.modes import Examination
from diagnosis.report import write_report
from diagnosis.verdict import Finding, context_findings, find_causes
from diagnosis.workload import Saved, first_prompts, lengthened, read_saved
from export import export, merged_weights
from train_grpo import Checkpoint, Config, ConfigError, ModelFiles, Ranks

ADVICE = "Give a run's folder, one of its checkpoints, a file from its mismatch/, or --config FILE."


def parse(arguments: Sequence[str] | None, command: str | None = None) -> tuple[Config, Saved | None, int]:
    """`command` is how the user starts this tool."""
    command = command or shlex.join([sys.executable, sys.argv[0]])
    torchrun = shlex.join([sys.executable, "-m", "torch.distributed.run"])  # .venv/bin may not be on PATH
    text = __doc__.replace("torchrun", torchrun).replace("python launch/diagnose.py", command)
    parser = argparse.ArgumentParser(command, description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("items", nargs="*", metavar="[RUN | CHECKPOINT | SAVED.jsonl | FILE.yaml] key.path=value")
    parser.add_argument("--config", metavar="FILE", help="by default the run's config.yaml")
    parser.add_argument("--preset", action="append", default=[], metavar="NAME", help="as for training")
    parser.add_argument("--new-tokens", type=int, default=256, metavar="N", help="the most that a sample gets (256)")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args(arguments)
    if options.new_tokens < 1:
        raise ConfigError("--new-tokens must be positive.")
    overrides, config_file, saved = options.items, options.config, None
    if not overrides and not config_file:
        raise ConfigError(ADVICE)
    if overrides and ("=" not in overrides[0] or Path(overrides[0]).exists()):
        path = train_grpo._or_shipped(overrides.pop(0)).resolve()
        if not path.exists():
            raise ConfigError(f"There is no {path}. {ADVICE}")
        if path.suffix.lower() in (".yaml", ".yml"):
            config_file = path
        else:
            saved = read_saved(path) if path.is_file() else None
            is_checkpoint = (path / "checkpoint.json").exists()
            run = path.parent.parent if saved or is_checkpoint else path
            if is_checkpoint:
                overrides.insert(0, f"checkpoint.resume_from={path}")
            if not config_file:
                config_file = run / "config.yaml"
                overrides.insert(0, f"output_dir={run}")  # the run may have moved
                if not config_file.exists():
                    raise ConfigError(f"{run} is no run's folder. {ADVICE}")
    return train_grpo.load_config(config_file, overrides, options.preset), saved, options.new_tokens


def export_initial(config: Config, folder: Path, gpu: bool) -> None:
    """model.name with the adapter that a run begins from."""
    plain = config.model.model_copy(update={"lora": None})
    files, base = ModelFiles(config.model), ModelFiles(plain)
    assert files.adapter
    wrapped, outline = train_grpo.build_outline(config.model, files, gpu), train_grpo.build_outline(plain, base, gpu)
    empty = train_grpo.saved_tensors(wrapped)
    adapter = {name: files.adapter.initial(name, tensor.shape, config.seed) for name, tensor in empty.items()}
    weights = merged_weights(
        base, outline, adapter, train_grpo.lora_scales(wrapped), train_grpo._adapted_experts(wrapped)
    )
    train_grpo.export_model(weights, base, outline.dtype, folder)


@contextmanager
def weights_on_disk(config: Config, start: Checkpoint | None, folder: Path, ranks: Ranks) -> Iterator[Config]:
    """The config, with the checkpoint or adapter in its model. transformers and vLLM need them exported."""
    model = config.model.model_copy(update={"lora": None})
    if not start and not (config.model.lora and config.model.lora.adapter):
        yield config.model_copy(update={"model": model})
        return
    try:
        ranks.from_first(lambda: shutil.rmtree(folder, ignore_errors=True))
        if start:
            ranks.from_first(lambda: export(start.folder, folder, None, model.trust_remote_code, base=model.name))
        else:
            ranks.from_first(lambda: export_initial(config, folder, ranks.gpu))
        yield config.model_copy(update={"model": model.model_copy(update={"name": str(folder)})})
    finally:
        if ranks.first:
            shutil.rmtree(folder, ignore_errors=True)


def with_vision_settled(config: Config, files: ModelFiles, saved: Saved | None, ranks: Ranks) -> Config:
    """As a run does, so that the exported model is also shown images."""
    if saved and any(sample.images for sample in saved.engine) and not files._vision:
        train_grpo._open_vision(files, config.model.vision)
    if not saved:
        train_grpo._look_for_images(config, files, dict(enumerate(config.data._sources.values())), ranks.from_first)
    if not files._vision:
        return config
    model = config.model.model_copy(update={"vision": config.model.vision.model_copy(update={"enabled": True})})
    return config.model_copy(update={"model": model})


def diagnose(
    config: Config, saved: Saved | None, new_tokens: int, folder: Path, ranks: Ranks, say: Callable[[str], None]
) -> list[Finding]:
    """Collective. Only the first rank's findings are complete."""
    files = train_grpo._open_model(config, train_grpo.Layout.of(config.vllm, ranks.size), say)
    train_grpo._check_machine(config, files._family, ranks)
    start = ranks.from_first(lambda: train_grpo.find_start(config, folder.parent, evaluating=True))
    say(f"Diagnosing {start.folder if start else config.model.name} on {ranks.size} rank(s)")
    if saved and any(not 0 <= token < files._family.vocabulary for s in saved.engine for token in s.token_ids):
        raise ConfigError(f"The saved samples have tokens that {config.model.name} lacks. Give their run's --config.")
    config = with_vision_settled(config, files, saved, ranks)
    prompts = [sample.prompt for sample in saved.engine] if saved else first_prompts(config, files)
    longest = max(len(prompt.token_ids) for prompt in prompts)
    findings = context_findings(config, files, longest)
    updates = start.facts["updates"] if start else 0
    if saved and saved.updates != updates:
        detail = (
            f"They were drawn after {saved.updates} updates, and these weights have had {updates}, so only their "
            "prompts are used. To choose the weights, set checkpoint.resume_from."
        )
        findings.append(Finding("the saved samples are of other weights", detail, is_fault=False))
        saved = None
    length = min(longest + config.generation.max_new_tokens + 1, files.context)  # a prefill samples one more token
    new_tokens = max(min(new_tokens, (length - longest) // 2), 1)
    prompts += lengthened(prompts, length - new_tokens - 1, files._family.never_sampled)
    with weights_on_disk(config, start, folder / "model", ranks) as on_disk:
        files = files if on_disk.model == config.model else ModelFiles(on_disk.model)
        evidence = Examination(on_disk, files, prompts, length, new_tokens, ranks, say).run(saved)
    findings += find_causes(evidence, config, files)
    if ranks.first:
        say(f"\nThe report and error_by_position.png go to {folder}\n\n{write_report(evidence, findings, folder)}")
    return findings


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> None:
    console = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    try:
        config, saved, new_tokens = parse(arguments, command)
        folder = Path(config.output_dir).expanduser().absolute() / "diagnosis"
        rank = os.environ.get("RANK", "0")
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        with train_grpo.lock_folder(folder) if rank == "0" else open(os.devnull):
            output = sys.stdout if config.logger.verbose else train_grpo.divert_output(folder / f"logs/rank_{rank}.log")
            ranks = Ranks()

            def say(text: str) -> None:
                if ranks.first:
                    train_grpo.write_line(text, output)

            findings = diagnose(config, saved, new_tokens, folder, ranks, say)
        faulty = ranks.from_first(lambda: any(finding.is_fault for finding in findings))
        dist.destroy_process_group()
    except KeyboardInterrupt:
        train_grpo.end_with(train_grpo.Stopped("Ctrl-C"), console)
    except Exception as error:
        train_grpo.end_with(error, console, "diagnosis")
    sys.exit(train_grpo.GuardError.exit_code if faulty else 0)


if __name__ == "__main__":
    main()
