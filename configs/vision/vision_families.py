"""What differs between vision-language families."""

from typing import NamedTuple


class VisionFamily(NamedTuple):
    language_model: str = "language_model"  # the attribute of transformers' base model
    has_mrope: bool = False  # a token has three positions, and an image's are its rows and columns
    has_deepstack: bool = False  # features of some of the tower's layers are added in the first layers of the text
    is_bidirectional: bool = False  # an image's tokens also attend to its later ones
    engine_prefix: str = ""  # of the language model's weights, where vLLM holds its head apart from it
    has_pipeline: bool = True  # vLLM can run it with pipeline parallelism


IDEFICS = VisionFamily("text_model", engine_prefix="model.text_model.", has_pipeline=False)
QWEN = VisionFamily(has_mrope=True)
QWEN3_VL = QWEN._replace(has_deepstack=True)

# By the model_type at the top of config.json.
FAMILIES = {
    "gemma3": VisionFamily(is_bidirectional=True),
    "idefics3": IDEFICS,
    "qwen2_5_vl": QWEN,
    "qwen2_vl": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL,
}
