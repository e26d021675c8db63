"""What differs between vision-language families."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class VisionFamily(NamedTuple):
    language_model: str = "language_model"  # the attribute of transformers' base model
    has_mrope: bool = False  # a token has three positions, and an image's are its rows and columns
    has_deepstack: bool = False  # features of some of the tower's layers are added in the first layers of the text
    bidirectional: str = ""  # "all" or "sliding": the layers in which an image's tokens also attend to its later ones
    # From the language model and a pack's tokens, with padding in place of its images': its further arguments.
    token_inputs: Callable[[Any, Tensor], dict[str, Tensor]] | None = None
    engine_buffers: str = ""  # the attribute in which vLLM's model passes something to its layers, beside embeddings
    engine_prefix: str = ""  # of the language model's weights, where vLLM holds its head apart from it
    has_pipeline: bool = True  # vLLM can run it with pipeline parallelism


def _per_layer_embeddings(body: Any, token_ids: Tensor) -> dict[str, Tensor]:
    return {"per_layer_inputs": body.get_per_layer_inputs(token_ids, None)} if body.hidden_size_per_layer_input else {}


IDEFICS = VisionFamily("text_model", engine_prefix="model.text_model.", has_pipeline=False)
QWEN = VisionFamily(has_mrope=True)
QWEN3_VL = QWEN._replace(has_deepstack=True, engine_buffers="deepstack_input_embeds")

# By the model_type at the top of config.json.
FAMILIES = {
    "gemma3": VisionFamily(bidirectional="all"),
    "gemma4": VisionFamily(
        bidirectional="sliding", token_inputs=_per_layer_embeddings, engine_buffers="per_layer_embeddings"
    ),
    "idefics3": IDEFICS,
    "qwen2_5_vl": QWEN,
    "qwen2_vl": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL,
}


def family_of(config: Any) -> VisionFamily:
    if config.model_type not in FAMILIES:
        raise ValueError(f"only {', '.join(FAMILIES)} train on images, and it is a {config.model_type}")
    family = FAMILIES[config.model_type]
    if config.model_type == "gemma4" and config.text_config.use_bidirectional_attention != "vision":  # E2B and E4B
        return family._replace(bidirectional="")
    return family
