"""What becomes of vLLM's engine arguments and worker methods, where `bridge/config/settings.py` does not say."""


def _names(text):
    return set(text.split())


# vLLM's front end, scheduler, executor, connectors, model classes or loader act on these, whoever the worker is.
DONE_BY_VLLM = _names("""
    model model_weights served_model_name tokenizer hf_config_path skip_tokenizer_init tokenizer_mode trust_remote_code
    download_dir safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size load_format
    config_format revision code_revision hf_token hf_overrides model_class_overrides tokenizer_revision model_impl
    model_loader_extra_config ignore_patterns use_tqdm_on_load pt_load_map_location shuffle_safetensors_files
    allow_deprecated_quantization generation_config override_generation_config disable_sliding_window
    enable_ep_weight_filter expert_placement_strategy max_parallel_loading_workers
    master_addr master_port nnodes node_rank cpu_distributed_timeout_seconds numa_bind numa_bind_nodes numa_bind_cpus
    data_parallel_rank data_parallel_start_rank data_parallel_address data_parallel_rpc_port data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_hybrid_lb data_parallel_external_lb
    data_parallel_multi_port_external_lb dp_sync_interval _api_process_count _api_process_rank ray_workers_use_nsight
    enable_shm_tensor_arena watchdog_config shutdown_timeout worker_cls worker_extension_cls
    prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit num_gpu_blocks_override watermark
    disable_hybrid_kv_cache_manager enable_extensible_kv_cache kv_events_config
    max_num_scheduled_tokens long_prefill_token_threshold long_prefill_token_threshold_adaptive pp_microbatch_min_tokens
    max_num_active_seqs max_num_inflight_kv_loads max_async_kv_loads_per_step max_num_queued_reqs max_num_queued_tokens
    enable_chunked_prefill scheduler_reserve_full_isl prefill_schedule_interval enable_prefill_hold
    prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold
    scheduling_policy async_scheduling_depth stream_interval
    max_logprobs enable_trace_replay structured_outputs_config reasoning_parser reasoning_parser_plugin tokens_only
    io_processor_plugin renderer_num_workers fail_on_environ_validation
    disable_log_stats aggregate_engine_logging show_hidden_metrics_for_version otlp_traces_endpoint log_level
    collect_detailed_traces per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample logging_config
    custom_histogram_buckets enable_mfu_metrics enable_logging_iteration_details enable_log_requests
    allowed_local_media_path allowed_media_domains language_model_only limit_mm_per_prompt enable_mm_embeds
    interleave_mm_strings media_io_kwargs mm_processor_kwargs mm_processor_cache_gb mm_processor_cache_type
    mm_hasher_algorithm mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
    mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap mm_tensor_ipc mm_processor_device
    mm_ipc_gpu_memory_gb mm_device_do_normalize disable_chunked_mm_input encoder_cache_size enable_mm_processor_stats
    default_mm_loras pooler_config
""")
HONOURED = _names("""
    dtype seed max_model_len block_size enable_prefix_caching gpu_memory_utilization kv_cache_memory_bytes
    max_num_batched_tokens max_num_seqs logprobs_mode masked_token_ids reasoning_config enforce_eager async_scheduling
    cudagraph_capture_sizes max_cudagraph_capture_size scheduler_cls additional_config device_ids
    tensor_parallel_size pipeline_parallel_size data_parallel_size data_parallel_size_local enable_expert_parallel
    prefill_context_parallel_size decode_context_parallel_size dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
    mamba_cache_dtype mamba_block_size enable_mamba_shared_prefix_checkpoint
    distributed_timeout_seconds spec_method spec_model spec_tokens
    enable_eplb all2all_timeout_seconds disable_custom_all_reduce enable_prompt_embeds logits_processors
    enable_lora max_loras max_lora_rank max_cpu_loras lora_dtype lora_target_modules skip_mm_profiling
    enable_return_routed_experts aux_output_config disable_nccl_for_dp_synchronization
""")  # the last asks for what we always do
# Refused by `bridge/config/limits.py` or by a plugin, whole or for some values.
LIMITED = _names("""
    return_sampling_mask runner convert mm_encoder_only video_pruning_rate enable_cumem_allocator
    kv_cache_dtype distributed_executor_backend all2all_backend enable_dbo ubatch_size eplb_config cpu_offload_gb
    offload_group_size quantization quantization_config watermark_config profiler_config ec_transfer_config
    enable_sleep_mode attention_backend enable_fault_tolerance weight_transfer_config
    speculative_config kv_transfer_config kv_offloading_size kv_offloading_backend
    mamba_config mamba_ssm_cache_dtype use_replayssm enable_mamba_cache_stochastic_rounding
""")
# A field of these gets a warning, unless it is honoured or refused.
TUNING = _names("""
    compilation_config attention_config kernel_config ir_op_priority enable_flashinfer_autotune
    sparse_indexer_topk_backend
""")
# These mean nothing without a feature or a kind of model that is refused.
OF_REFUSED_FEATURES = _names("""
    video_pruning_method ec_events_config ec_manager_config
    max_expert_lora_rank enable_mixed_moe_lora_format enable_moe_shared_loras max_lora_cls_labels
    replayssm_buffer_len mamba_cache_philox_rounds mamba_ssu_algorithm
    offload_backend cpu_offload_params offload_num_in_group offload_prefetch_step
    offload_params dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
    elastic_ep_max_dp_size fault_tolerance_config kv_cache_dtype_skip_layers
    diffusion_config engram_config swa_bounded_replay
""")

# Of --speculative-config.
SPECULATIVE = _names("""
    num_speculative_tokens model subfolder method custom_method revision code_revision max_model_len quantization
    draft_tensor_parallel_size tensor_parallel_size draft_decode_context_parallel_size draft_load_config
    prompt_lookup_max prompt_lookup_min draft_sample_method rejection_sample_method kv_cache_dtype
    prefill_skip_draft_verification target_model_config target_parallel_config draft_model_config draft_parallel_config
    enforce_eager num_speculative_tokens_per_batch_size index_share_for_mtp_iteration
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens
    suffix_decoding_max_spec_factor suffix_decoding_min_token_prob draft_enable_eplb
    resolved_draft_num_redundant_experts
""")
OF_REFUSED_SPECULATION = _names("""
    synthetic_acceptance_rates synthetic_acceptance_length
    fly_window_size fly_entropy_threshold fly_entropy_top_k
""")

# Methods whose default in vLLM's WorkerBase is right for us.
INHERITED = _names("""
    set_mamba_block_size set_kv_cache_layout extensible_kv_cache_unsupported_reason disable_extensible_kv_cache
    extend_kv_cache check_health notify_kv_cache_ready synchronize_device
    reset_mm_cache supports_draft_weight_updates apply_model get_model_inspection vocab_size
""")
# Methods of vLLM's GPU worker that only it calls, or that an engine calls only for a refused feature.
NEVER_CALLED = _names("""
    sleep_mode_backend annotate_profile randomize_dummy_inputs get_compilation_match_table get_encoder_timing_stats
    set_kv_cache_reclaimable
""")
