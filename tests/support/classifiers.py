"""Tiny sequence classifiers, for reward models."""

import functools

import torch
from tiny import ARCHITECTURES, COMMON, TEMPLATE, make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification


def make_classifier(folder, model_type="llama", template=TEMPLATE, **changes):
    torch.manual_seed(2)
    settings = COMMON | ARCHITECTURES.get(model_type, {"model_type": model_type}) | {"num_labels": 1} | changes
    AutoModelForSequenceClassification.from_config(AutoConfig.for_model(**settings)).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


@functools.cache
def _loaded(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder).eval()


@torch.no_grad()
def plain_score(folder, token_ids):
    """The logits of one text, without padding."""
    return _loaded(str(folder))(torch.tensor([token_ids])).logits[0].tolist()
