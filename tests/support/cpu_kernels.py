"""Plain versions of the kernels that vLLM's CPU back end lacks. Its layers, loading and caches are the real ones."""

from contextlib import contextmanager, suppress
from unittest.mock import patch

import torch
import torch.nn.functional as F

import train_grpo


def tokens_with_states(layer, slots, starts, continues):
    """For each token of the step: its row, a function that convolves its input, and its request's recurrent state."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    history, states = layer.kv_cache
    history = history if is_conv_state_dim_first() else history.transpose(1, 2)
    for slot, start, stop, has_state in zip(slots, starts, starts[1:], continues, strict=False):
        if not has_state:
            history[slot], states[slot] = 0, 0

        def convolve(inputs, earlier=history[slot]):
            window = torch.cat([earlier, inputs[:, None]], 1)
            earlier.copy_(window[:, 1:])
            bias = 0 if layer.conv1d.bias is None else layer.conv1d.bias
            return F.silu((window * layer.conv1d.weight[:, 0]).sum(1) + bias)

        for row in range(start, stop):
            yield row, convolve, states[slot]


def gated_delta_net(mixed, b, a, output, layer_name):
    from vllm.forward_context import get_forward_context
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step = context.attn_metadata[layer.prefix]
    starts = step.non_spec_query_start_loc.tolist()
    continues = [True] * len(starts) if step.has_initial_state is None else step.has_initial_state.tolist()
    for row, convolve, state in tokens_with_states(layer, step.non_spec_state_indices_tensor, starts, continues):
        heads, width = len(state), layer.key_dim // layer.tp_size  # the state is [heads, value size, key size]
        query, key, value = convolve(mixed[row]).tensor_split([width, 2 * width])
        query, key = (x.view(-1, layer.head_k_dim) for x in (query, key))
        query, key = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
        query, key = (x.repeat_interleave(heads // len(x), 0)[:, :, None] for x in (query, key))
        state *= (-layer.A_log.exp() * F.softplus(a[row] + layer.dt_bias)).exp()[:, None, None]
        state += b[row].sigmoid()[:, None, None] * (value.view(heads, -1, 1) - state @ key) * key.mT
        output[row] = (state @ query)[..., 0] * layer.head_k_dim**-0.5


def mamba(layer, projected_states, output):
    from vllm.forward_context import get_forward_context

    if get_forward_context().attn_metadata is None:
        return
    step = get_forward_context().attn_metadata[layer.prefix]
    slots, starts, continues = [], list(range(step.num_decodes + 1)), [True] * step.num_decodes
    if step.num_decodes:
        slots += step.state_indices_tensor_d.flatten().tolist()
    if step.num_prefills:
        slots += step.state_indices_tensor_p.flatten().tolist()
        starts += (step.query_start_loc_p[1:] + step.num_decodes).tolist()
        continues += step.has_initial_states_p.tolist()
    _, mixed, steps = projected_states.split([layer.tped_intermediate_size, layer.tped_conv_size, len(layer.A)], 1)
    for row, convolve, state in tokens_with_states(layer, slots, starts, continues):
        heads, size, width = state.shape
        inputs, B, C = layer.split_hidden_states_B_C_fn(convolve(mixed[row]))
        B, C = (x.view(-1, 1, width).repeat_interleave(heads * width // len(x), 0) for x in (B, C))
        inputs, dt = inputs.view(heads, size, 1), F.softplus(steps[row] + layer.dt_bias)[:, None, None]
        state.mul_((dt * layer.A[:, None, None]).exp()).add_(dt * inputs * B)
        output[row] = (state @ C.mT + layer.D[:, None, None] * inputs).flatten()


def with_float32_sinks(attend):
    """The kernel takes sinks only in bfloat16. A sink of 0, which is exact there, reveals the softmax's denominator."""

    def attention(*, s_aux, output, **arguments):
        attend(s_aux=None, output=output, **arguments)
        if s_aux is not None:
            attend(s_aux=torch.zeros_like(s_aux).bfloat16(), output=(damped := torch.empty_like(output)), **arguments)
            output /= 1 + s_aux.exp()[:, None] * (
                output.norm(dim=2, keepdim=True) / damped.norm(dim=2, keepdim=True) - 1
            )

    return attention


def noting_images(build):
    def build_and_note(builder, common_prefix_len, common_attn_metadata, **options):
        metadata = build(builder, common_prefix_len, common_attn_metadata, **options)
        metadata.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
        return metadata

    return build_and_note


def with_images_seen_whole(forward):
    """The CPU kernel ignores the ranges within which vLLM wants attention both ways, and a GPU's follows them."""
    by_layer = {}

    def attention(self, layer, query, key, value, kv_cache, step, output, **options):
        forward(self, layer, query, key, value, kv_cache, step, output, **options)
        if step is None:
            return output
        owner, block = layer.kv_sharing_target_layer_name or layer.layer_name, kv_cache.shape[2]
        by_slot = by_layer.setdefault(owner, {})  # the kernel's own cache is packed
        if owner == layer.layer_name:
            by_slot.update(zip(step.slot_mapping.tolist(), torch.stack([key, value], 1), strict=False))
        for request, ranges in (step.mm_prefix_range or {}).items():
            start, stop = step.query_start_loc[request : request + 2].tolist()
            cached = int(step.seq_lens[request]) - (stop - start)
            for first, last in (span for span in ranges if span[1] >= cached):
                queries, keys = torch.arange(max(first, cached), last + 1), torch.arange(last + 1)
                slots = step.block_table[request, keys // block] * block + keys % block
                seen = torch.stack([by_slot[slot] for slot in slots.tolist()]).permute(1, 2, 0, 3)
                visible = queries[:, None] - keys < (layer.sliding_window or last + 1)
                rows = queries + start - cached
                mixed = F.scaled_dot_product_attention(
                    query[rows].transpose(0, 1), *seen, visible, scale=self.scale, enable_gqa=True
                )
                output[rows] = mixed.transpose(0, 1)
        return output

    return attention


def with_a_bias_outside_groups(select):
    """Without groups of experts, it knows neither a sigmoid nor a bias. One group means the same."""

    def select_experts(**arguments):
        if arguments.get("e_score_correction_bias") is not None and not arguments["use_grouped_topk"]:
            arguments |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
        return select(**arguments)

    return select_experts


def allowing_experts_without_a_gate(check):
    def post_init(config):
        with suppress(NotImplementedError):  # its last check
            check(config)

    return post_init


@contextmanager
def more_kinds_of_experts():
    if not train_grpo._is_pinned("vllm"):  # newer releases have a whole router on a CPU
        yield
        return
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, MoEActivation

    experts, is_grouped = cpu_fused_moe.CPUFusedMOE, cpu_fused_moe.CPUFusedMOE.check_grouped_gemm

    def check_grouped_gemm(self, layer):
        return is_grouped(self, layer) if layer.moe_config.is_act_and_mul else (False, "none")

    with (
        patch.object(FusedMoEConfig, "__post_init__", allowing_experts_without_a_gate(FusedMoEConfig.__post_init__)),
        patch.object(cpu_fused_moe, "select_experts", with_a_bias_outside_groups(cpu_fused_moe.select_experts)),
        patch.object(experts, "check_grouped_gemm", check_grouped_gemm),
        patch.dict(cpu_fused_moe._CPU_MOE_ACT_FN, {MoEActivation.RELU2_NO_MUL: lambda x: x.relu().square()}),
    ):
        yield


@contextmanager
def supplied():
    if torch.cuda.is_available():
        yield
        return
    from vllm import _custom_ops
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl as Kernel
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder as Planner

    attention = with_float32_sinks(_custom_ops.cpu_attention_with_kv_cache)
    with (
        patch.object(train_grpo, "_check_cpu_kernels"),
        patch.object(torch.ops.vllm, "cpu_gdn_attention_core", gated_delta_net, create=True),
        patch("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention.register_cpu_gdn_attention_ops"),
        patch.object(MambaMixer2, "conv_ssm_forward", mamba),
        patch.object(Mixer2RMSNormGated, "forward_cuda", Mixer2RMSNormGated.forward_native),
        patch.object(_custom_ops, "cpu_attention_with_kv_cache", attention),
        patch.object(Planner, "build", noting_images(Planner.build)),
        patch.object(Kernel, "forward", with_images_seen_whole(Kernel.forward)),
        more_kinds_of_experts(),
    ):
        yield
