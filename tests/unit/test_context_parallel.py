"""Which context-parallel sizes a model takes, which one `auto` picks, and how ranks divide a pack."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import make_group

import train_grpo
from train_grpo import GIB, ConfigError, Layout, MemoryBudget, ModelShape

MEDIUM = ModelShape(1_543_714_304, 233_373_696, 28, 1536, 1536, 256, 8960, 151936, 2)  # Qwen2.5-1.5B


def configured(*overrides):
    return train_grpo.load_config(None, ["model.name=a/b", "data.train=c/d", *overrides])


def sizes_of(folder, ranks, asked="auto"):
    config = configured(f"model.name={folder}", f"model.context_parallel_size={asked}").model
    outline = train_grpo.build_outline(config, train_grpo.ModelFiles(config), gpu=False)
    return train_grpo._context_parallel_sizes(config, outline, ranks)


def test_a_size_divides_the_ranks_and_the_heads(model):
    assert [sizes_of(model(), ranks) for ranks in (1, 3, 6, 8)] == [(1,), (1,), (1, 2), (1, 2, 4)]
    with pytest.raises(ConfigError, match=r"8 must divide .* ranks \(8\) .* heads \(4\). These do: 1, 2, 4"):
        sizes_of(model(), 8, asked=8)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("qwen3.5", "recurrent"), ("granite4-h", "recurrent"), ("lfm2", "recurrent"), ("gemma2", "own attention")],
)
def test_a_model_that_cannot_share_a_pack_is_refused_and_auto_leaves_it_alone(model, name, reason):
    assert sizes_of(model(name), 4) == (1,)
    with pytest.raises(ConfigError, match=f"context_parallel_size: must be 1, .*{reason}"):
        sizes_of(model(name), 4, asked=2)


def test_auto_takes_the_smallest_size_at_which_the_longest_sample_fits():
    def plan(tokens, asked="auto"):
        config = configured(f"model.context_parallel_size={asked}", "vllm.kv_cache_gib=20")
        return MemoryBudget(config, MEDIUM, Layout(4), context_parallel_sizes=(1, 2, 4), node_ranks=2).plan(
            40 * GIB, tokens
        )

    lengths = [2_000, 200_000, 350_000]
    assert [plan(tokens).context_parallel_size for tokens in lengths] == [1, 2, 4]
    assert all(plan(tokens).tokens_that_fit >= tokens for tokens in lengths)
    assert plan(200_000, asked=1).tokens_that_fit < 200_000 and plan(350_000, asked=2).tokens_that_fit < 350_000
    assert plan(2_000, asked=4).context_parallel_size == 4
    assert plan(600_000).tokens_that_fit < 600_000 and plan(600_000).context_parallel_size == 2, "within a node"


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=3), max_size=3), st.sampled_from([2, 3, 4]))
def test_each_token_and_each_row_of_a_pack_belongs_to_one_rank(groups, size):
    pack = train_grpo.Pack.build([make_group(n, 7, lengths) for n, lengths in enumerate(groups)], "cpu", size)
    members = [SimpleNamespace(group_name="", size=lambda: size, rank=lambda n=n: n) for n in range(size)]
    parts = [train_grpo._SharedPack(pack, member) for member in members]
    own = [part.own_tokens(pack.token_ids) for part in parts]
    assert len({len(tokens) for tokens in own}) == 1 and torch.equal(torch.cat(own), pack.token_ids)
    at_rows = [tokens[part.own_rows(pack.rows)] for part, tokens in zip(parts, own, strict=True)]
    assert torch.equal(torch.cat(at_rows), pack.token_ids[pack.rows])
    assert torch.equal(torch.cat([pack.targets[part.rows] for part in parts]), pack.targets)
    assert [part.reports for part in parts].count(True) == 1


def test_an_evaluation_does_not_inherit_the_size(tmp_path):
    (tmp_path / "config.yaml").write_text(train_grpo.dump_config(configured("model.context_parallel_size=2")))
    _, config = train_grpo.parse_command(["--eval", f"output_dir={tmp_path}"])
    assert config.model.context_parallel_size == "auto"
