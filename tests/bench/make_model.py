"""Write the benchmark's model: random weights in the shape of Qwen2.5-1.5B, or of another with --shape.

    python tests/bench/make_model.py FOLDER

At temperature 1 it ends a completion with the same probability at every token, so lengths are geometric, with
the long tail of real rollouts, whichever trainer samples it. Its tokenizer has one token for each byte.
"""

import argparse
import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = 0
BIAS_CHANNEL, BIAS_INPUT = 0, 0.125
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES = {
    "qwen2.5-1.5b": ("qwen2", (28, 1536, 8960, 12, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "qwen2.5-7b": ("qwen2", (28, 3584, 18944, 28, 4), {"vocab_size": 152064}),
    # Two of Qwen3-30B-A3B's 48 layers.
    "qwen3-moe-2l": ("qwen3_moe", (2, 2048, 6144, 32, 4), {"vocab_size": 151936, "head_dim": 128, **EXPERTS}),
}


def byte_tokenizer(size):
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {pieces[n] if n < len(pieces) else f"Ġt{n}": n for n in range(size)}
    bytewise = Tokenizer(models.BPE(vocabulary, merges=[]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    template = "{% for turn in messages %}{{ turn.role + ': ' + turn.content + '\n' }}{% endfor %}assistant: "
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token=pieces[END], pad_token=pieces[END], chat_template=template
    )


@torch.no_grad()
def fix_stop_probability(model, probability):
    """Keep one channel constant from the embedding to the head, and let only the end token's logit depend on it."""
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    embedding[:, BIAS_CHANNEL] = BIAS_INPUT
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.mul_(0.01)[..., BIAS_CHANNEL, :] = 0
    model.model.norm.weight.fill_(0.1)[BIAS_CHANNEL] = 1  # or the tied head would favour the token just read
    states = model.model(torch.randint(1, len(embedding), (1, 1024))).last_hidden_state[0].float()
    going_on = torch.logsumexp(states @ head[END + 1 :].float().T, dim=1)
    head[END] = 0
    head[END, BIAS_CHANNEL] = torch.median((going_on + math.log(probability)) / states[:, BIAS_CHANNEL])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--mean-length", type=float, default=512)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b")
    parser.add_argument("--layers", type=int, help="by default the shape's")
    options = parser.parse_args()
    kind, (layers, *sizes), rest = SHAPES[options.shape]
    sizes = dict(zip(SIZES, [options.layers or layers, *sizes], strict=True))
    config = AutoConfig.for_model(kind, **sizes, **rest, eos_token_id=END)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        fix_stop_probability(model, 1 / options.mean_length)
    model.save_pretrained(options.folder)
    byte_tokenizer(config.vocab_size).save_pretrained(options.folder)


if __name__ == "__main__":
    main()
