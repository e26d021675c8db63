"""Faults in the way of an image, on one side only."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch

import train_grpo


def count_encodings(trainer, passes):
    vision = trainer.engine.files._vision
    pixels, train = vision.pixels, trainer.train

    def counted_training():
        with patch.object(vision, "pixels", lambda image: passes.update({"decoded images": 1}) or pixels(image)):
            train()
        core = trainer.engine.llm.llm_engine.engine_core.engine_core
        passes["vLLM keeps features on the host"] = core.mm_receiver_cache is not None

    trainer.train = counted_training


def plant_each(trainer):
    """By fault: the error that it causes, or None. The steps take two rows that differ only in their images."""
    engine, policy, stream = trainer.engine, trainer.policy, trainer._collector.stream
    stream.prompts = [prompt for prompt in stream.prompts if prompt.content == "\ufffcWhat?"]
    one, other = (prompt.images for prompt in stream.prompts)

    def swapped(samples):
        return [replace(sample, images=one if sample.images == other else other) for sample in samples]

    make_packs, inputs = policy.make_packs, engine._images.inputs
    tensor = next(iter(engine._images.tensors.values()))

    def step():
        trainer.sync()
        trainer.step(100)

    def sync_with_a_changed_tower():
        take = engine._images.take_tower

        def damaging(*args):
            yield from take(*args)
            tensor.view(-1)[0] += 0.01

        with patch.object(engine._images, "take_tower", damaging):
            engine.sync(policy.weights(), policy.version)

    faults = {
        "none": (nullcontext(), step),
        "trainer": (patch.object(policy, "make_packs", lambda samples: make_packs(swapped(samples))), step),
        "engine": (patch.object(engine._images, "inputs", lambda samples: inputs(swapped(samples))), step),
        "tower": (torch.no_grad(), sync_with_a_changed_tower),
    }
    outcomes = {}
    for name, (fault, act) in faults.items():
        try:
            with fault:
                act()
            outcomes[name] = None
        except train_grpo.GuardError as error:
            outcomes[name] = str(error)
    return outcomes
