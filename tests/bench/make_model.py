"""Write the benchmark's model: random weights in the shape of Qwen2.5-1.5B, or of another with --shape.

    python tests/bench/make_model.py FOLDER

At temperature 1 it ends a completion with the same probability at every token, so lengths are geometric, with
the long tail of real rollouts, whichever trainer samples it. Its tokenizer has one token for each byte.
"""

import argparse
import inspect
import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

END = 0
BIAS_CHANNEL, BIAS_INPUT = 0, 0.125
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_5 = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "mrope_section": [11, 11, 10], "mrope_interleaved": True}
# Qwen3.5 is published with a vision tower. This one is tiny, since text does not pass through it.
TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "deepstack_visual_indexes": []}
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SHAPES = {
    "smollm2-360m": ("llama", (32, 960, 2560, 15, 5), {"vocab_size": 49152, "tie_word_embeddings": True}),
    "qwen2.5-1.5b": ("qwen2", (28, 1536, 8960, 12, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "qwen2.5-7b": ("qwen2", (28, 3584, 18944, 28, 4), {"vocab_size": 152064}),
    # Two of Qwen3-30B-A3B's 48 layers.
    "qwen3-moe-2l": ("qwen3_moe", (2, 2048, 6144, 32, 4), {"vocab_size": 151936, "head_dim": 128, **EXPERTS}),
    "qwen3.5-2b": ("qwen3_5", (24, 2048, 6144, 8, 2), {"vocab_size": 248320, "head_dim": 256, **QWEN3_5}),
}


def byte_tokenizer(config):
    special = {getattr(config, key): token for key, token in VISION_TOKENS.items() if hasattr(config, key)}
    pieces = dict(enumerate(["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())])) | special
    vocabulary = {pieces.get(n, f"Ġt{n}"): n for n in range(config.get_text_config().vocab_size)}
    bytewise = Tokenizer(models.BPE(vocabulary, merges=[]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(list(special.values()))
    text = "(turn.content if turn.content is string else turn.content[0].text)"  # TRL gives a processor blocks
    template = "{% for turn in messages %}{{ turn.role + ': ' + " + text + " + '\n' }}{% endfor %}assistant: "
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token=pieces[END], pad_token=pieces[END], chat_template=template
    )


@torch.no_grad()
def fix_stop_probability(model, probability):
    """Keep one channel constant from the embedding to the head, and let only the end token's logit depend on it."""
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    embedding[:, BIAS_CHANNEL] = BIAS_INPUT
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "experts.down_proj")):
            weight.mul_(0.01)[..., BIAS_CHANNEL, :] = 0
    decoder = model.get_decoder()
    offset = 1 - decoder.norm.weight[0].item()  # Qwen3.5's norms add 1 to their weights, which start at 0
    decoder.norm.weight.fill_(0.1 - offset)[BIAS_CHANNEL] = 1 - offset  # or a tied head would favour the last token
    states = decoder(torch.randint(1, len(embedding), (1, 1024))).last_hidden_state[0].float()
    going_on = torch.logsumexp(states @ head[END + 1 :].float().T, dim=1)
    head[END] = 0
    head[END, BIAS_CHANNEL] = torch.median((going_on + math.log(probability)) / states[:, BIAS_CHANNEL])


def write_model(folder, kind, settings, mean_length):
    settings = settings | {"eos_token_id": END}
    is_multimodal = kind == "qwen3_5"
    if is_multimodal:
        from transformers.models.qwen3_5 import modeling_qwen3_5

        # transformers' PyTorch code, since fla's kernels need a GPU and minutes to compile.
        modeling_qwen3_5.torch_chunk_gated_delta_rule = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
        tower = TOWER | {"out_hidden_size": settings["hidden_size"]}
        settings = {"text_config": settings, "vision_config": tower, "tie_word_embeddings": True}
    config = AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        builder = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        model = builder.from_config(config, dtype=torch.bfloat16)
        fix_stop_probability(model, 1 / mean_length)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(config)
    tokenizer.save_pretrained(folder)
    if is_multimodal:  # TRL and its engine load the processor even for text
        images, videos = Qwen2VLImageProcessor(patch_size=16), Qwen3VLVideoProcessor()
        Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--mean-length", type=float, default=512)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b")
    parser.add_argument("--layers", type=int, help="by default the shape's")
    options = parser.parse_args()
    kind, (layers, *sizes), rest = SHAPES[options.shape]
    sizes = dict(zip(SIZES, [options.layers or layers, *sizes], strict=True))
    write_model(options.folder, kind, sizes | rest, options.mean_length)


if __name__ == "__main__":
    main()
