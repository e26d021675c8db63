"""Plain transformers as the yardstick. Nothing here shares the trainer's forward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_grpo import ModelFiles, ModelShape, Sample, Sampling, by_group, decoder_layers, mismatch

SLICE_TOKENS = 1024  # of each sample in one forward pass, so that neither attention nor logits grow with its length
BATCH_TOKENS = 4096  # a longer group goes one sample at a time
FITTED_TOKENS = 256


def error_of(gaps: np.ndarray) -> float:
    """The guard's figure. A gap that is not finite counts as the largest."""
    finite = torch.from_numpy(np.nan_to_num(gaps, nan=math.inf))
    return mismatch(finite, torch.zeros_like(finite))["token_mult_prob_error_capped"].mean().item()


@dataclass
class Row:
    """One way to compute logprobs, against float32. The arrays have an entry for each token."""

    sampling: Sampling
    positions: np.ndarray
    gaps: np.ndarray
    rounding: np.ndarray  # the gaps of plain transformers in the run's dtype
    tokens_per_second: float | None = None
    fits: Sampling | None = None  # other sampling settings, under which the logprobs would be right

    def within(self, selected: np.ndarray) -> Row:
        return Row(self.sampling, self.positions[selected], self.gaps[selected], self.rounding[selected])

    @property
    def error(self) -> float:
        return error_of(self.gaps)

    @property
    def limit(self) -> float:
        """Twice what rounding does to these same tokens, with room for chance where they are few."""
        return 1.001 + (error_of(self.rounding) - 1) * (2 + 8 / math.sqrt(len(self.gaps)))

    def halves(self, long_from: int) -> list[Row | None]:
        """The tokens at short positions, and those at long ones."""
        long = self.positions >= long_from
        return [self.within(part) if part.any() else None for part in (~long, long)]

    def excess(self, long_from: int) -> float:
        """The error beyond rounding, in the worse half."""
        return max(half.error - error_of(half.rounding) for half in self.halves(long_from) if half)

    def passes(self, long_from: int) -> bool:
        return all(half.error <= half.limit for half in self.halves(long_from) if half)


def read_logprobs(logits: Tensor, targets: Tensor, sampling: Sampling) -> Tensor:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    kept = logits = logits.float() / sampling.temperature
    if sampling.top_k:
        kept = TopKLogitsWarper(sampling.top_k)(None, kept)
    if sampling.top_p < 1:
        kept = TopPLogitsWarper(sampling.top_p)(None, kept)
    own = logits.gather(1, targets[:, None])
    return own[:, 0] - kept.scatter(1, targets[:, None], own).logsumexp(1)


def minimise(cost: Callable[[float], float], low: float, high: float) -> float:
    for _ in range(20):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = (low, right) if cost(left) < cost(right) else (left, high)
    return (low + high) / 2


class Reference:
    """The weights on disk, in the run's dtype. A large model stays on the host and visits the GPU by layers."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM

        plain = "eager" if getattr(files.config, "attn_logit_softcapping", None) else None
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            files.folder, dtype=dtype, attn_implementation=plain, trust_remote_code=files.trust_remote_code
        ).eval()
        self.dtype, self.device = dtype, device
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(device)
        if device.type == "cuda" and self.model.get_memory_footprint() < torch.cuda.mem_get_info()[0] / 4:
            self.model.to(device)

    @staticmethod
    def working_bytes(shape: ModelShape, length: int) -> int:
        """In float32: a layer and the embeddings, the keys and values of a batch, and a few copies of its logits."""
        cache = 2 * shape.layers * max(shape.kv, shape.latent) * max(length, BATCH_TOKENS)
        return 4 * (
            shape.largest_layer + 2 * shape.vocabulary * shape.hidden + cache + 3 * BATCH_TOKENS * shape.vocabulary
        )

    @contextmanager
    def cast(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> Iterator[None]:
        homes = [parameter.data for parameter in parameters]
        for parameter in parameters:
            parameter.data = parameter.data.to(self.device).to(dtype)
        yield
        for parameter, home in zip(parameters, homes, strict=True):
            parameter.data = home

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        layers, visit = decoder_layers(self.model), ExitStack()
        inner = {parameter for layer in layers for parameter in layer.parameters()}

        def arrive(layer: torch.nn.Module, _: object) -> None:
            visit.enter_context(self.cast(list(layer.parameters()), dtype))

        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(self.cast([p for p in self.model.parameters() if p not in inner], dtype))
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(arrive))
                stack.enter_context(layer.register_forward_hook(lambda *_: visit.close()))
            yield

    def logits(self, samples: Sequence[Sample]) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """In parts: some chosen tokens' places among those of all samples, their logits, and their ids."""
        done, batches = 0, []
        for group in by_group(samples):
            batches += [group] if sum(len(s.token_ids) for s in group) <= BATCH_TOKENS else [[s] for s in group]
        for group in batches:
            ids = np.zeros((len(group), max(len(sample.token_ids) for sample in group)), np.int64)
            places = np.full(ids.shape, -1)
            for row, sample in enumerate(group):  # padded on the right, where no real token looks
                ids[row, : len(sample.token_ids)] = sample.token_ids
                places[row, sample.chosen.nonzero()[0]] = np.arange(done, done := done + sample.length)
            tokens, cache = torch.from_numpy(ids).to(self.device), None
            for start in range(0, ids.shape[1] - 1, SLICE_TOKENS):
                span = slice(start, start + SLICE_TOKENS)
                output = self.model(tokens[:, :-1][:, span], past_key_values=cache, use_cache=True)
                cache, wanted = output.past_key_values, places[:, 1:][:, span]
                if (selected := torch.from_numpy(wanted >= 0).to(self.device)).any():
                    yield wanted[wanted >= 0], output.logits[selected], tokens[:, 1:][:, span][selected]

    def logprobs(self, samples: Sequence[Sample], sampling: Sampling, dtype: torch.dtype) -> np.ndarray:
        logprobs = np.zeros(sum(sample.length for sample in samples))
        with self.computing_in(dtype):
            for places, logits, targets in self.logits(samples):
                logprobs[places] = read_logprobs(logits, targets, sampling).cpu().numpy()
        return logprobs

    def judge(self, samples: Sequence[Sample], sampling: Sampling, long_from: int) -> Row:
        """Compare the logprobs that the samples hold. They must be in the order of their groups."""
        exact = self.logprobs(samples, sampling, torch.float32)
        rounded = exact if self.dtype == torch.float32 else self.logprobs(samples, sampling, self.dtype)
        claimed = np.concatenate([sample.logprobs[sample.chosen] for sample in samples])
        positions = np.concatenate([sample.chosen.nonzero()[0] for sample in samples])
        row = Row(sampling, positions, claimed - exact, rounded - exact)
        if not row.passes(long_from) and np.isfinite(claimed).all():
            row.fits = self.fit_sampling(samples, claimed, row)
        return row

    def fit_sampling(self, samples: Sequence[Sample], claimed: np.ndarray, row: Row) -> Sampling | None:
        """Another temperature, or no truncation, if that explains nearly all of the gaps."""
        sampling, every = row.sampling, math.ceil(len(claimed) / FITTED_TOKENS)
        with self.computing_in(torch.float32):
            parts = [[part[found[0] % every == 0] for part in found] for found in self.logits(samples)]
        places = np.concatenate([part[0] for part in parts])
        logits, targets = (torch.cat([torch.as_tensor(part[n]) for part in parts]) for n in (1, 2))

        def fitted(start: Sampling) -> tuple[float, Sampling]:
            def at(exponent: float) -> Sampling:
                return replace(start, temperature=start.temperature * 2**exponent)

            def gaps(exponent: float) -> np.ndarray:
                return claimed[places] - read_logprobs(logits, targets, at(exponent)).cpu().numpy()

            best = minimise(lambda exponent: np.abs(gaps(exponent)).mean(), -4, 4)
            return error_of(gaps(best)), at(best)

        error, best = min(map(fitted, {sampling, replace(sampling, top_p=1.0, top_k=None)}), key=lambda fit: fit[0])
        # A lower temperature magnifies rounding.
        limit = 1.002 + (row.limit - 1) * max(1, sampling.temperature / best.temperature)
        return best if error <= limit and error - 1 < (error_of(row.gaps[places]) - 1) / 2 else None

    def faint_embeddings(self, vocabulary: int) -> list[int]:
        """Tokens that were never trained. Normalisation blows their rounding up."""
        norms = self.model.get_input_embeddings().weight[:vocabulary].norm(dim=1, dtype=torch.float32)
        return (norms < 1e-3 * norms.median()).nonzero()[:, 0].tolist()

    def rotary_frequencies(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self.model.named_buffers() if name.endswith("inv_freq")}
