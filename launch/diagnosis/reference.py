"""Reference logprobs from plain transformers. Nothing here shares the trainer's forward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from train_grpo import (
    ConfigError,
    ModelFiles,
    ModelShape,
    Sample,
    Sampling,
    _bare_model,
    _ruling_out,
    by_group,
    decoder_layers,
    fill_tensor,
    mismatch,
    open_checkpoint,
    persistent_buffers,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from vision_processor import Vision

SLICE_TOKENS = 1024  # tokens of each sample per forward pass, so that attention and logits do not grow with its length
BATCH_TOKENS = 4096  # a group with more tokens than this runs one sample at a time
FITTED_TOKENS = 256  # the most tokens that fit_sampling uses


def error_of(gaps: np.ndarray) -> float:
    """Return token_mult_prob_error_capped for these logprob differences. One that is not finite counts as the cap."""
    finite = torch.from_numpy(np.nan_to_num(gaps, nan=math.inf))
    return mismatch(finite, torch.zeros_like(finite))["token_mult_prob_error_capped"].mean().item()


@dataclass
class Row:
    """A row of the report: one mode's logprobs, compared with float32. The arrays have an entry for each token."""

    sampling: Sampling
    positions: np.ndarray
    gaps: np.ndarray  # this mode's logprob minus the float32 reference's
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
        """The largest error that passes: twice the rounding error on the same tokens, and more if they are few."""
        return 1.001 + (error_of(self.rounding) - 1) * (2 + 8 / math.sqrt(len(self.gaps)))

    @property
    def overflows(self) -> bool:
        """Whether plain transformers gives a logprob that is not finite."""
        return not np.isfinite(self.rounding).all()

    def halves(self, long_from: int) -> list[Row | None]:
        """Split the row into the tokens before position `long_from` and the rest. An empty half is None."""
        long = self.positions >= long_from
        return [self.within(part) if part.any() else None for part in (~long, long)]

    def excess(self, long_from: int) -> float:
        """Return the error beyond rounding, in the worse half."""
        return max(half.error - error_of(half.rounding) for half in self.halves(long_from) if half)

    def passes(self, long_from: int) -> bool:
        return all(half.error <= half.limit for half in self.halves(long_from) if half)


def read_logprobs(logits: Tensor, targets: Tensor, sampling: Sampling) -> Tensor:
    """Return the targets' logprobs after temperature, top-k and top-p. Truncation never removes the target."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = logits.float() / sampling.temperature
    kept = logits
    if sampling.top_k:
        kept = TopKLogitsWarper(sampling.top_k)(None, kept)
    if sampling.top_p < 1:
        kept = TopPLogitsWarper(sampling.top_p)(None, kept)
    target_logits = logits.gather(1, targets[:, None])
    return target_logits[:, 0] - kept.scatter(1, targets[:, None], target_logits).logsumexp(1)


def minimise(cost: Callable[[float], float], low: float, high: float) -> float:
    """Find the minimum of `cost` between `low` and `high` by ternary search."""
    for _ in range(20):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        if cost(left) < cost(right):
            high = right
        else:
            low = left
    return (low + high) / 2


def _batches(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Make a batch of each group, or of each of its samples if the group is too long or has images."""
    batches = []
    for group in by_group(samples):
        has_images = any(sample.images for sample in group)
        if sum(len(sample.token_ids) for sample in group) <= BATCH_TOKENS and not has_images:
            batches.append(group)
        else:
            batches.extend([sample] for sample in group)
    return batches


def _load_model(files: ModelFiles, dtype: torch.dtype) -> tuple[PreTrainedModel, PreTrainedModel | None]:
    """The language model, and with images the whole model that it is a part of."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    family, whole = files._family, None
    options = {"dtype": dtype, "attn_implementation": "eager" if family.attention_logit_cap else None}
    if files._quantisation:  # transformers cannot dequantise blocks that are cut at an edge, as DeepSeek-V3's are
        model, stored = _bare_model(family.config, files.trust_remote_code, **options), open_checkpoint(files)
        for name, tensor in [*model.named_parameters(), *persistent_buffers(model).items()]:
            fill_tensor(tensor.data, name, model, files, stored)
    elif family.is_multimodal:
        whole = AutoModelForImageTextToText.from_pretrained(files.folder, **options)
        with torch.device("meta"):
            model = _bare_model(family.config, files.trust_remote_code, **options)
        decoder = whole.get_decoder()
        model.model, model.lm_head = getattr(decoder, "model", decoder), whole.get_output_embeddings()
    else:
        model = AutoModelForCausalLM.from_pretrained(files.folder, trust_remote_code=files.trust_remote_code, **options)
    if family.prepare and not model.is_custom_code():
        family.prepare(model)
    if files._vision and not whole:
        raise ConfigError("model.name: the diagnosis cannot show images to a quantised checkpoint.")
    return model, whole if files._vision else None


def _image_arguments(vision: Vision, sample: Sample, token_ids: Tensor) -> dict[str, Tensor]:
    """What the processor gives the whole model besides the tokens."""
    pictures = [image.for_the_model() for image in sample.images]
    given = vision.process(" ".join([vision.processor.image_token] * len(pictures)), pictures)
    arguments = {name: value.to(token_ids.device) for name, value in given.items()}
    del arguments["input_ids"], arguments["attention_mask"]
    is_image = (token_ids == vision.image_token).long()
    return {name: is_image if name.endswith("token_type_ids") else value for name, value in arguments.items()}


class Reference:
    """The model as saved on disk, in the run's dtype. A large one stays on the CPU and moves to the GPU by layers."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.whole = _load_model(files, dtype)
        self.all_parts = (self.whole or self.model).eval()
        self.vision, self.never_sampled = files._vision, files._family.never_sampled
        self.logit_cap = files._family.logit_cap
        self.dtype = dtype
        self.device = device
        for buffer in self.all_parts.buffers():
            buffer.data = buffer.data.to(device)
        if device.type == "cuda" and self.all_parts.get_memory_footprint() < torch.cuda.mem_get_info()[0] / 4:
            self.all_parts.to(device)

    @staticmethod
    def working_bytes(shape: ModelShape, length: int) -> int:
        """Estimate the GPU memory that the reference needs in float32."""
        weights = shape.largest_layer + 2 * shape.vocabulary * shape.hidden  # one layer, the embeddings and the head
        kv_cache = 2 * shape.layers * max(shape.kv, shape.latent) * max(length, BATCH_TOKENS)
        logits = 3 * BATCH_TOKENS * shape.vocabulary  # three copies
        return 4 * (weights + kv_cache + logits)

    @contextmanager
    def cast(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> Iterator[None]:
        """Move the parameters to the device and to `dtype`, and restore them afterwards."""
        originals = [parameter.data for parameter in parameters]
        for parameter in parameters:
            parameter.data = parameter.data.to(self.device).to(dtype)
        yield
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Run the model in `dtype`. Each decoder layer is cast only for the time of its own forward pass."""
        layers = decoder_layers(self.model)
        in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        outside_layers = [parameter for parameter in self.all_parts.parameters() if parameter not in in_layers]
        current_layer = ExitStack()

        def cast_layer(layer: torch.nn.Module, _: object) -> None:
            current_layer.enter_context(self.cast(list(layer.parameters()), dtype))

        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(self.cast(outside_layers, dtype))
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(cast_layer))
                stack.enter_context(layer.register_forward_hook(lambda *_: current_layer.close()))
            yield

    def logits(self, samples: Sequence[Sample]) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Yield (places, logits, token ids) for the tokens in the loss mask, one forward pass at a time.

        A token's place is its index among the loss-mask tokens of all samples.
        """
        next_place = 0
        for batch in _batches(samples):
            width = max(len(sample.token_ids) for sample in batch)
            ids = np.zeros((len(batch), width), np.int64)  # padded on the right, where no real token attends
            places = np.full(ids.shape, -1)
            for row, sample in enumerate(batch):
                ids[row, : len(sample.token_ids)] = sample.token_ids
                places[row, sample.loss_mask.nonzero()[0]] = np.arange(next_place, next_place + sample.length)
                next_place += sample.length
            tokens = torch.from_numpy(ids).to(self.device)
            inputs, targets, target_places = tokens[:, :-1], tokens[:, 1:], places[:, 1:]
            for span, logits in self.forward(inputs, batch[0]):
                wanted = target_places[:, span]
                selected = torch.from_numpy(wanted >= 0).to(self.device)
                if selected.any():
                    possible = _ruling_out(self.never_sampled, logits[selected])
                    yield wanted[wanted >= 0], possible, targets[:, span][selected]

    def forward(self, inputs: Tensor, first: Sample) -> Iterator[tuple[slice, Tensor]]:
        """Yield the logits of a batch, a slice of tokens at a time. A sample with images is alone in its batch."""
        spans = [slice(start, start + SLICE_TOKENS) for start in range(0, inputs.shape[1], SLICE_TOKENS)]
        if self.whole and self.vision:
            images = _image_arguments(self.vision, first, inputs) if first.images else {}
            hidden = self.whole.model(inputs, use_cache=False, **images).last_hidden_state
            cap = self.logit_cap
            for span in spans:
                logits = self.whole.lm_head(hidden[:, span])
                yield span, (logits / cap).tanh() * cap if cap else logits
            return
        cache = None
        for span in spans:
            output = self.model(inputs[:, span], past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            yield span, output.logits

    def logprobs(self, samples: Sequence[Sample], sampling: Sampling, dtype: torch.dtype) -> np.ndarray:
        logprobs = np.zeros(sum(sample.length for sample in samples))
        with self.computing_in(dtype):
            for places, logits, targets in self.logits(samples):
                logprobs[places] = read_logprobs(logits, targets, sampling).cpu().numpy()
        return logprobs

    def judge(self, samples: Sequence[Sample], sampling: Sampling, long_from: int) -> Row:
        """Compare the samples' logprobs with the reference's. The samples must be ordered by group."""
        exact = self.logprobs(samples, sampling, torch.float32)
        rounded = exact if self.dtype == torch.float32 else self.logprobs(samples, sampling, self.dtype)
        claimed = np.concatenate([sample.logprobs[sample.loss_mask] for sample in samples])
        positions = np.concatenate([sample.loss_mask.nonzero()[0] for sample in samples])
        row = Row(sampling, positions, claimed - exact, rounded - exact)
        if not row.passes(long_from) and np.isfinite(claimed).all():
            row.fits = self.fit_sampling(samples, claimed, row)
        return row

    def fit_sampling(self, samples: Sequence[Sample], claimed: np.ndarray, row: Row) -> Sampling | None:
        """Find another temperature, with or without top-p and top-k, that explains nearly all of the gaps."""
        sampling = row.sampling
        stride = math.ceil(len(claimed) / FITTED_TOKENS)
        kept_places, kept_logits, kept_targets = [], [], []
        with self.computing_in(torch.float32):
            for places, logits, targets in self.logits(samples):
                keep = places % stride == 0
                kept_places.append(places[keep])
                kept_logits.append(logits[keep])
                kept_targets.append(targets[keep])
        places, logits, targets = np.concatenate(kept_places), torch.cat(kept_logits), torch.cat(kept_targets)

        def fitted(start: Sampling) -> tuple[float, Sampling]:
            def at(exponent: float) -> Sampling:
                return replace(start, temperature=start.temperature * 2**exponent)

            def gaps(exponent: float) -> np.ndarray:
                return claimed[places] - read_logprobs(logits, targets, at(exponent)).cpu().numpy()

            best = minimise(lambda exponent: np.abs(gaps(exponent)).mean(), -4, 4)
            return error_of(gaps(best)), at(best)

        untruncated = replace(sampling, top_p=1.0, top_k=None)
        fits = [fitted(start) for start in {sampling, untruncated}]
        error, best = min(fits, key=lambda fit: fit[0])
        # A lower temperature magnifies rounding.
        limit = 1.002 + (row.limit - 1) * max(1, sampling.temperature / best.temperature)
        if error <= limit and error - 1 < (error_of(row.gaps[places]) - 1) / 2:
            return best
        return None

    def faint_embeddings(self, vocabulary: int) -> list[int]:
        """Return the untrained tokens, whose embedding is nearly zero. Normalisation magnifies their rounding error."""
        norms = self.model.get_input_embeddings().weight[:vocabulary].norm(dim=1, dtype=torch.float32)
        return (norms < 1e-3 * norms.median()).nonzero()[:, 0].tolist()

    def rotary_frequencies(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self.model.named_buffers() if name.endswith("inv_freq")}
