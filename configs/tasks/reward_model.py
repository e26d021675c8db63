"""A sequence classifier as a reward, on the GPU of each engine's first rank.

rewards: [{model: HUB_ID_OR_FOLDER}]
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

Text = str | list[dict[str, Any]]
BATCH_TOKENS = 8192  # with padding


class RewardModel:
    def __init__(
        self, name: str, *, output: str | None = None, max_tokens: int = 8192, trust_remote_code: bool = False
    ) -> None:
        """Reads all but the weights. `output` names the class whose probability is the score, if there are several."""
        self.name, self.trust = name, {"trust_remote_code": trust_remote_code}
        self.config = AutoConfig.from_pretrained(name, **self.trust)
        self.tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left", **self.trust)
        self.model: Any = None
        self.lock = threading.Lock()  # one batch at a time, which is what the memory plan counts
        kinds = self.config.architectures or []
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise ValueError(f"it is no sequence classifier, but a {', '.join(kinds) or 'model of no stated class'}")
        classes = {label: int(number) for number, label in self.config.id2label.items()}
        if output not in classes and (output is not None or len(classes) > 1):
            raise ValueError(f"kwargs.output must name one of its classes, {list(classes)}")
        self.output = classes[str(output)] if len(classes) > 1 else None
        context = getattr(self.config.get_text_config(), "max_position_embeddings", max_tokens)
        self.max_tokens = min(max_tokens, context, self.tokenizer.model_max_length)
        if self.max_tokens < 8:
            raise ValueError("kwargs.max_tokens must be at least 8")
        self.gpu_bytes = self.estimate_bytes()

    def estimate_bytes(self) -> int:
        """In bfloat16: the weights, one layer's activations for a batch, and its attention mask."""
        with torch.device("meta"):
            outline = AutoModelForSequenceClassification.from_config(self.config, **self.trust)
        text, tokens = self.config.get_text_config(), max(BATCH_TOKENS, self.max_tokens)
        width = 10 * text.hidden_size + 4 * getattr(text, "intermediate_size", 4 * text.hidden_size)
        return 2 * (outline.num_parameters() + tokens * (width + 2 * self.max_tokens))

    def load(self, device: torch.device) -> None:
        if self.model is not None:
            return
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        model, report = AutoModelForSequenceClassification.from_pretrained(
            self.name, dtype=dtype, output_loading_info=True, **self.trust
        )
        if report["missing_keys"]:  # which transformers would fill with random values
            raise ValueError(f"its checkpoint lacks {min(report['missing_keys'])}")
        model.config.get_text_config().use_cache = False
        self.model = model.to(device).eval()

    def __call__(
        self, prompts: list[Text], completions: list[Text], log_metric: Callable[[str, float], None], **_: Any
    ) -> list[float]:
        with self.lock:
            inputs = list(map(self.encode, prompts, completions))
            for encoded in inputs:
                log_metric("reward_model_cut_rate", len(encoded["input_ids"]) >= self.max_tokens)
            return [score for batch in _batches(inputs) for score in self.score(batch)]

    def encode(self, prompt: Text, completion: Text) -> dict[str, list[int]]:
        """A text that is too long loses its beginning."""
        options = {"truncation": True, "max_length": self.max_tokens, "return_attention_mask": True}
        before, after = _messages(prompt, "user"), _messages(completion, "assistant")
        if self.tokenizer.chat_template:
            text = self.tokenizer.apply_chat_template([*before, *after], tokenize=False)
            return dict(self.tokenizer(text, add_special_tokens=False, **options))
        pair = ("\n\n".join(message["content"] for message in messages) for messages in (before, after))
        return dict(self.tokenizer(*pair, **options))

    @torch.inference_mode()
    def score(self, batch: list[dict[str, list[int]]]) -> list[float]:
        # A decoder reads its score at the last token that is not padding. Without such a token, any unused one will do.
        padding = getattr(self.config.get_text_config(), "pad_token_id", None)
        if padding is None:
            used = {token for encoded in batch for token in encoded["input_ids"]}
            padding = self.model.config.get_text_config().pad_token_id = min(set(range(len(used) + 1)) - used)
        tensors = {}
        for key in batch[0]:
            rows = [torch.tensor(encoded[key]) for encoded in batch]
            padded = torch.nn.utils.rnn.pad_sequence(rows, True, padding if key == "input_ids" else 0)
            tensors[key] = padded.to(self.model.device)
        logits = self.model(**tensors).logits.float()
        return (logits[:, 0] if self.output is None else logits.softmax(1)[:, self.output]).tolist()


def _messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _batches(inputs: list[dict[str, list[int]]]) -> Iterator[list[dict[str, list[int]]]]:
    batch: list[dict[str, list[int]]] = []
    for encoded in inputs:
        longest = max(len(one["input_ids"]) for one in [*batch, encoded])
        if batch and longest * (len(batch) + 1) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(encoded)
    yield batch
