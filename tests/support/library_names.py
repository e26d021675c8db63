"""What the two adapters rely on: by "module" or "module:Class", the names that it must define."""

VLLM = {
    "vllm._custom_ops": "_supports_onednn",
    "vllm.config.model:ModelConfig": "uses_mrope is_multimodal_model",
    "vllm.sampling_params:RequestOutputKind": "DELTA",
    "vllm.envs": "VLLM_CACHE_ROOT",
    "vllm.platforms.interface:Platform": "is_cpu",
    "vllm.config.vllm:VllmConfig": """
        model_config parallel_config cache_config lora_config use_v2_model_runner _is_default_v2_model_runner_model
        _get_v2_model_runner_unsupported_features max_concurrent_batches""",
    "vllm.config.cache:CacheConfig": "enable_prefix_caching num_gpu_blocks",
    "vllm.config.compilation:CUDAGraphMode": "separate_routine",
    "vllm.sampling_params:SamplingParams": """
        min_p presence_penalty frequency_penalty repetition_penalty logit_bias allowed_token_ids bad_words min_tokens
        extra_args output_kind""",
    "vllm.config.parallel:ParallelConfig": "data_parallel_size",
    "vllm.config.scheduler:SchedulerConfig": "async_scheduling",
    "vllm.distributed.device_communicators.cpu_communicator:_CPUSHMDistributed": "make_group_name",
    "vllm.model_executor.models.registry:_ModelRegistry": "get_supported_archs register_model",
    # The front end
    "vllm.entrypoints.llm:LLM": """
        llm_engine apply_model collective_rpc sleep wake_up reset_prefix_cache init_weight_transfer_engine
        start_weight_update update_weights finish_weight_update""",
    "vllm.v1.engine.llm_engine:LLMEngine": """
        engine_core output_processor vllm_config dp_group add_request abort_request has_unfinished_requests
        is_sleeping""",
    "vllm.v1.engine.output_processor:OutputProcessor": "abort_requests",
    "vllm.v1.engine.core_client:InprocClient": "engine_core get_output execute_dummy_batch",
    "vllm.logprobs:Logprob": "logprob",
    "vllm.v1.engine:EngineCoreOutputs": "outputs",
    "vllm.v1.engine:EngineCoreOutput": "request_id new_token_ids new_logprobs finish_reason routed_experts",
    # The core and its scheduler
    "vllm.v1.engine.core:EngineCore": "scheduler model_executor batch_queue vllm_config",
    "vllm.v1.executor.abstract:Executor": "execute_model sample_tokens collective_rpc",
    "vllm.v1.core.sched.scheduler:Scheduler": """
        _try_schedule_encoder_inputs
        requests running has_requests kv_cache_config scheduler_config max_model_len num_lookahead_tokens use_pp
        enable_return_routed_experts has_mamba_layers num_spec_tokens connector""",
    "vllm.v1.core.sched.output:SchedulerOutput": """
        make_empty num_scheduled_tokens total_num_scheduled_tokens num_common_prefix_blocks scheduled_cached_reqs
        has_structured_output_requests""",
    "vllm.v1.core.sched.output:CachedRequestData": "req_ids new_block_ids num_computed_tokens num_output_tokens",
    "vllm.v1.request:Request": """
        request_id num_computed_tokens num_prompt_tokens num_in_flight_tokens num_output_placeholders
        is_prefill_chunk mm_features""",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "num_blocks kv_cache_groups",
    "vllm.v1.kv_cache_interface:KVCacheGroupSpec": "kv_cache_spec",
    "vllm.v1.outputs:ModelRunnerOutput": "req_ids req_id_to_index sampled_token_ids logprobs routed_experts",
    "vllm.v1.outputs:RoutedExpertsLists": "routing_data",
    "vllm.v1.outputs:LogprobsLists": "logprobs",
    # Only on a GPU
    "vllm.model_executor.warmup.kernel_warmup": "_warmup_ll_bf16_router_gemm",
    "vllm.v1.worker.worker_base:WorkerBase": "model_runner",
    "vllm.v1.worker.utils:AttentionGroup": "backend",
    "vllm.v1.attention.backend:AttentionBackend": "get_name",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": """
        vllm_config use_dcp pcp_manager lora_config attn_groups model_state main_stream cudagraph_manager block_tables
        kv_cache_config kv_caches update_requests prepare_inputs prepare_attn sample postprocess_sampled
        sample_tokens sampler req_states max_num_reqs max_num_tokens execute_model_state get_model""",
    "vllm.v1.worker.gpu.model_runner:ExecuteModelState": "input_batch",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": """
        init_routed_experts_capturer _bind_routed_experts_capturer _get_attention_kv_cache_gid""",
    "vllm.model_executor.layers.fused_moe.routed_experts_capturer:RoutedExpertsCapturer": "device_buffer",
    "vllm.v1.worker.gpu.model_states.interface:ModelState": "supports_mm_inputs encoder_runner",
    "vllm.v1.worker.gpu.states:RequestState": "prefill_len",
    "vllm.v1.worker.gpu.sample.sampler:Sampler": "add_request sampling_states",
    "vllm.v1.worker.gpu.sample.states:SamplingStates": "temperature seeds",
    "vllm.v1.worker.gpu.async_utils:AsyncOutput": "model_runner_output",
    "vllm.forward_context:ForwardContext": "attn_metadata",
    "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadata": "block_table seq_lens slot_mapping",
    "vllm.v1.worker.gpu.model_states.default:DefaultModelState": "prepare_inputs prepare_attn rope_state",
    "vllm.v1.worker.gpu.mm.rope:RopeState": "positions",
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager": """
        dispatch run_fullgraph capture cudagraph_mode use_breakable_cg""",
    "vllm.v1.worker.gpu.cudagraph_utils:BatchExecutionDescriptor": "cg_mode",
    "vllm.v1.worker.gpu.block_table:BlockTables": "compute_slot_mappings slot_mappings",
    "vllm.v1.worker.gpu.input_batch:InputBatch": """
        req_ids input_ids positions seq_lens idx_mapping idx_mapping_np query_start_loc num_reqs num_tokens
        num_tokens_after_padding logits_indices cu_num_logits""",
    "vllm.v1.worker.gpu.sample.output:SamplerOutput": "sampled_token_ids logprobs_tensors",
    # Layers
    "vllm.model_executor.models.llama:LlamaForCausalLM": "load_weights embed_input_ids compute_logits",
    "vllm.model_executor.models.qwen3:Qwen3DecoderLayer": "self_attn mlp input_layernorm post_attention_layernorm",
    "vllm.model_executor.models.qwen3:Qwen3Attention": "qkv_proj o_proj q_norm k_norm rotary_emb attn scaling",
    "vllm.model_executor.models.qwen2:Qwen2MLP": "gate_up_proj down_proj",
    "vllm.model_executor.layers.layernorm:RMSNorm": "variance_epsilon",
    "vllm.model_executor.layers.attention.attention:Attention": "attn_backend attn_type kv_cache layer_name",
    "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbeddingBase": "is_neox_style rotary_dim cos_sin_cache",
    "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding": "forward_native",
    "vllm.model_executor.models.gpt_oss:GptOssForCausalLM": "hf_to_vllm_mapper",
    "vllm.model_executor.models.utils:WeightsMapper": "orig_to_new_stacked apply_list",
    "vllm.model_executor.models.interfaces:SupportsMultiModal": "get_language_model",
    "vllm.model_executor.models.transformers.base:Base": "_decorate_for_torch_compile",
    "vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2": "in_proj tped_intermediate_size ssm_state_size",
    "vllm.model_executor.layers.fused_moe.cpu_fused_moe:CPUFusedMOE": "check_grouped_gemm",
    "vllm.model_executor.layers.linear:LinearBase": "tp_size quant_method",
    "vllm.model_executor.layers.linear:RowParallelLinear": "bias",
    "vllm.model_executor.layers.linear:QKVParallelLinear": "num_heads head_size num_kv_head_replicas",
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding": "tp_size shard_indices",
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices": "num_org_elements",
    "vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase": "process_weights_after_loading",
    "vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase": "moe_kernel",
    "vllm.model_executor.layers.rotary_embedding": "_ROPE_DICT",
    "vllm.model_executor.layers.fused_moe.cpu_fused_moe": "select_experts",
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig": "tp_size tp_rank ep_size",
    "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner": "routed_experts router is_monolithic",
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts": "moe_config forward_monolithic",
    "vllm.model_executor.layers.fused_moe.router.base_router:BaseRouter": "capture_fn",
    # Images
    "vllm.model_executor.model_loader.base_loader": "initialize_model",
    "vllm.multimodal.inputs": "MultiModalBatchedField MultiModalFieldElem MultiModalKwargsItem PlaceholderRange",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "mm_position",
    "vllm.multimodal.inputs:PlaceholderRange": "offset length",
    "vllm.model_executor.models.gemma4_mm:Gemma4ForConditionalGeneration": "embed_multimodal _suppress_token_ids",
    "vllm.v1.worker.gpu.mm.encoder_runner:EncoderRunner": "inputs_embeds",
    # Tool parsers
    "vllm.tool_parsers.abstract_tool_parser:ToolParserManager": "list_registered get_tool_parser",
    "vllm.tool_parsers.abstract_tool_parser:ToolParser": "extract_tool_calls",
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "tools",
    "vllm.entrypoints.openai.engine.protocol:ExtractedToolCallInformation": "tool_calls content",
    "vllm.entrypoints.openai.engine.protocol:FunctionCall": "name arguments",
}

# The names above that the newest vLLM lacks, or has in another place.
MOVED_OR_GONE = {
    "vllm._custom_ops": "_supports_onednn",
    "vllm.config.vllm:VllmConfig": """
        use_v2_model_runner _is_default_v2_model_runner_model _get_v2_model_runner_unsupported_features""",
    "vllm.entrypoints.llm:LLM": "init_weight_transfer_engine start_weight_update update_weights finish_weight_update",
    "vllm.v1.engine:EngineCoreOutput": "new_logprobs",
    "vllm.v1.core.sched.scheduler:Scheduler": "enable_return_routed_experts",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_common_prefix_blocks",
    "vllm.v1.outputs:ModelRunnerOutput": "req_id_to_index routed_experts",
} | {
    place: VLLM[place]
    for place in (
        "vllm.v1.kv_cache_interface:KVCacheGroupSpec",
        "vllm.v1.outputs:RoutedExpertsLists",
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
        "vllm.model_executor.models.qwen2:Qwen2MLP",
        "vllm.model_executor.layers.fused_moe.cpu_fused_moe",
        "vllm.model_executor.layers.fused_moe.cpu_fused_moe:CPUFusedMOE",
        "vllm.entrypoints.openai.engine.protocol:ExtractedToolCallInformation",
        "vllm.entrypoints.openai.engine.protocol:FunctionCall",
    )
}

ADDED_FOR_NEWEST_VLLM = {
    "vllm.config.compilation:PassConfig": "default_fi_allreduce_fusion_max_size_mb",
    "vllm.config.model:ModelConfig": "hf_config masked_token_ids logits_processors return_sampling_mask",
    "vllm.config.vllm:VllmConfig": "watermark_config",
    "vllm.entrypoints.rl.offline:RLOfflineMixin": """
        init_weight_transfer_engine start_weight_update update_weights finish_weight_update""",
    "vllm.entrypoints.generate.base.protocol:ExtractedToolCallInformation": "tool_calls content",
    "vllm.entrypoints.generate.base.protocol:FunctionCall": "name arguments",
    "vllm.v1.engine.core_client:InprocClient": "last_step_model_executed _finalizer",
    "vllm.sampling_params:SamplingParams": "for_sampler_warmup",
    "vllm.v1.engine:EngineCoreOutputs": "packed_logprobs",
    "vllm.v1.outputs:LogprobsLists": "slice_request",
    "vllm.v1.core.sched.scheduler:Scheduler": "aux_output_connector max_num_scheduled_tokens",
    "vllm.v1.executor.uniproc_executor:AsyncOutputFuture": "async_output",
    "vllm.v1.worker.gpu.async_utils:AsyncOutput": "copy_event pending_aux_output",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "aux_output_connector gather_batch_req_state",
    "vllm.distributed.aux_output_connector.worker": "get_tp_group",
    "vllm.distributed.aux_output_connector.worker:AuxOutputWorkerConnector": "_capturer",
    "vllm.distributed.aux_output_connector.worker:PendingAuxOutput": "request_ids routed_experts query_start_loc",
    "vllm.model_executor.layers.fused_moe.routed_experts_capturer:RoutedExpertsCapturer": "snapshot_routing_data",
    "vllm.model_executor.models.llama": "LlamaForCausalLM",
    "vllm.model_executor.models.llama:LlamaMLP": "gate_up_proj down_proj",
    "vllm.model_executor.models.qwen3": "Qwen3ForCausalLM use_qwen2_attention",
    "vllm.model_executor.models.qwen3_vl": "StageMissingLayer",
    "vllm.model_executor.models.qwen3_vl_moe": "StageMissingLayer",
}

DEEPSPEED = {
    "deepspeed": "initialize init_distributed get_accelerator ops zero",
    "deepspeed.accelerator.cpu_accelerator:CPU_Accelerator": "is_fp16_supported",
    "deepspeed.ops": "__compatible_ops__",
    "deepspeed.utils.z3_leaf_module": "set_z3_leaf_modules",
    "deepspeed.utils.groups": "_get_zero_param_intra_parallel_group",
    "deepspeed.runtime.zero.partition_parameters": """
        Init ds_id ds_numel ds_shape ds_tensor ds_secondary_tensor partition_numel""",
    "deepspeed.runtime.engine:DeepSpeedEngine": """
        optimizer backward step was_step_applied empty_partition_cache zero_overlap_comm""",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": """
        optimizer param_groups fp16_groups fp16_partitioned_groups_flat fp32_partitioned_groups_flat
        initialize_optimizer_states reduce_and_partition_stream _offload_boundary_param_ids _get_norm_groups
        _prepare_sub_group _release_sub_group _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        _DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads check_overflow loss_scale
        reduce_ready_partitions_and_remove_grads partition_grads communication_data_type""",
}
