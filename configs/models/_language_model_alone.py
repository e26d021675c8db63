"""A causal language model for families of which transformers has only the multimodal one."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from transformers import PreTrainedConfig, PreTrainedModel

    from train_grpo import ModelFamily


def _with_a_head(config_class: type[PreTrainedConfig]) -> type[PreTrainedModel]:
    from transformers import MODEL_MAPPING

    body = MODEL_MAPPING[config_class]
    base = body.__base__

    def initialise(self: Any, config: PreTrainedConfig) -> None:
        base.__init__(self, config)
        self.model = body(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    members = {
        "__init__": initialise,
        "__module__": body.__module__,  # where transformers looks for what the model's code supports
        "config_class": config_class,
        "_tied_weights_keys": {"lm_head.weight": "model.embed_tokens.weight"},
    }
    return type(f"{body.__name__}WithHead", (base,), members)


def within_multimodal(family: ModelFamily) -> ModelFamily:
    return replace(family, model_class=_with_a_head(type(family.config)), engine_needs_multimodal=True)
