"""What becomes of each of RLlib's settings: it is honoured, has no meaning here, or is refused.

A test fails on any attribute of the five algorithms' configs, and any model key, that is in none of
these tables. Where a setting is both refused and listed otherwise, the refusal says where it holds.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .errors import SettingError, suggestion

OLD, NEW = "ModelV2", "RLModule"
_REPLAYING, _ASYNC = "DQN SAC", "APPO IMPALA"
_ALL = f"PPO {_ASYNC} {_REPLAYING}"


@dataclass(frozen=True)
class Refusal:
    """Of any value but the default. Names and algorithms are separated by spaces."""

    names: str
    advice: str
    stack: str | None = None
    algorithms: str = _ALL
    #: Other values that ask for what happens anyway.
    harmless: tuple[Any, ...] = ()
    #: Whether the default too is refused where a file spells it out, as it would have no effect.
    even_default: bool = False


@dataclass(frozen=True)
class Standings:
    honoured: str
    #: By the reason why they change nothing that a user could want.
    without_meaning: Mapping[str, str]
    refusals: tuple[Refusal, ...]

    def refusal(self, name: str, stack: str, algorithm: str) -> Refusal | None:
        for own in self.refusals:
            applies = own.stack in (None, stack) and algorithm in own.algorithms.split()
            if applies and name in own.names.split():
                return own
        return None

    def of(
        self, name: str, stack: str, algorithm: str
    ) -> Literal["honoured", "without meaning", "refused"] | None:
        if self.refusal(name, stack, algorithm):
            return "refused"
        if name in self.honoured.split():
            return "honoured"
        return (
            "without meaning" if name in " ".join(self.without_meaning.values()).split() else None
        )

    def problems(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any],
        stack: str,
        algorithm: str,
        spelled_out: Collection[str] = (),
    ) -> list[str]:
        """A sentence for each value that is refused."""
        found = []
        for own in self.refusals:
            if own.stack not in (None, stack) or algorithm not in own.algorithms.split():
                continue
            for name in filter(values.__contains__, own.names.split()):
                shown = _SHOWN_AS.get(name, name.strip("_"))
                is_set = values[name] != defaults.get(name) or (
                    own.even_default and shown in spelled_out
                )
                if is_set and values[name] not in own.harmless:
                    where = f" on the {stack} API stack" if own.stack else ""
                    found.append(
                        f"rllib_ext cannot honour the setting {shown!r}{where}. {own.advice}"
                    )
        return found


def raise_all(problems: list[str]) -> None:
    if problems:
        raise SettingError("\n".join(dict.fromkeys(problems)))


def unknown_keys(given: Collection[str], known: Collection[str], where: str) -> list[str]:
    return [
        f"{where} has no key {name!r} on this API stack. "
        + (_MOVED_MODEL_KEYS.get(name) or suggestion(name, known))
        for name in given
        if name not in known
    ]


#: Attributes that users set under another name.
_SHOWN_AS = {"optimization": "optimization_config"}
_WRAP = "Wrap the environment instead."
_IN_PROCESS = "Add env runners, or give a gymnasium VectorEnv as the environment."
_UNREAD = "RLlib does not read it."
_TIME_LIMIT = (
    "Give the environment a time limit: 'max_episode_steps' in env_config, for a Gymnasium id."
)
_BUFFER = "Use {!r} in 'replay_buffer_config'."

_DROPPED = """
_disable_execution_plan_api _enable_rl_module_api always_attach_evaluation_results
auto_wrap_old_gym_envs custom_async_evaluation_function enable_async_evaluation enable_connectors
input_evaluation max_requests_in_flight_per_aggregator_worker policy_map_cache
prioritized_replay_eps replay_mode replay_sequence_length sample_async synchronize_filters
use_state_preprocessor worker_side_prioritization
"""

#: Keys that RLlib once had, and what took their place. Those that were only renamed are accepted.
FORMER = {
    "horizon": _TIME_LIMIT,
    "soft_horizon": _TIME_LIMIT,
    "no_done_at_end": "Have the environment return truncated, not terminated.",
    "buffer_size": _BUFFER.format("capacity"),
    "prioritized_replay": _BUFFER.format("type"),
    "prioritized_replay_alpha": _BUFFER.format("alpha"),
    "prioritized_replay_beta": _BUFFER.format("beta"),
    "final_prioritized_replay_beta": _BUFFER.format("beta"),
    "prioritized_replay_beta_annealing_timesteps": _BUFFER.format("beta"),
    "replay_batch_size": "Use 'train_batch_size'.",
    "learning_starts": "Use 'num_steps_sampled_before_learning_starts'.",
    "sample_batch_size": "Use 'rollout_fragment_length'.",
    "timesteps_per_iteration": "Use 'min_sample_timesteps_per_iteration'.",
    "min_sample_timesteps_per_reporting": "Use 'min_sample_timesteps_per_iteration'.",
    "min_train_timesteps_per_reporting": "Use 'min_train_timesteps_per_iteration'.",
    "min_time_s_per_reporting": "Use 'min_time_s_per_iteration'.",
    "min_iter_time_s": "Use 'min_time_s_per_iteration'.",
    "metrics_smoothing_episodes": "Use 'metrics_num_episodes_for_smoothing'.",
    "collect_metrics_timeout": "Use 'metrics_episode_collection_timeout_s'.",
    "evaluation_num_episodes": "Use 'evaluation_duration'.",
    "sgd_minibatch_size": "Use 'minibatch_size'.",
    "shuffle_sequences": "Use 'shuffle_batch_per_epoch'.",
    "vf_share_layers": "It belongs in 'model_config', or on ModelV2 in 'model'.",
    "target_update_frequency": "Use 'target_network_update_freq'.",
    "num_aggregation_workers": "Use 'num_aggregator_actors_per_learner'.",
    "num_data_loader_buffers": "Use 'num_multi_gpu_tower_stacks', on ModelV2.",
    "max_sample_requests_in_flight_per_worker": "Use 'max_requests_in_flight_per_env_runner'.",
    "num_learner_workers": "Use 'num_learners'.",
    "num_gpus_per_learner_worker": "Use 'num_gpus_per_learner'.",
    "num_cpus_per_learner_worker": "Use 'num_cpus_per_learner'.",
    "ignore_worker_failures": "Use 'ignore_env_runner_failures'.",
    "recreate_failed_workers": "Use 'restart_failed_env_runners'.",
    "recreate_failed_env_runners": "Use 'restart_failed_env_runners'.",
    "exploration_fraction": "Use 'epsilon', a schedule of [step, value] pairs.",
    "exploration_final_eps": "Use 'epsilon', a schedule of [step, value] pairs.",
    "schedule_max_timesteps": "Use 'epsilon', a schedule of [step, value] pairs.",
    "optimization": "Use 'actor_lr', 'critic_lr' and 'alpha_lr'.",
    "Q_model": "Use 'model_config'.",
    "policy_model": "Use 'model_config'.",
    "use_pytorch": "Use 'framework'.",
    "eager": "Use 'framework': tf2.",
    "monitor": "Use `rllib-ext evaluate --video`.",
    "record_env": "Use `rllib-ext evaluate --video`.",
    "worker_cls": "rllib_ext sets its own workers.",
    "env_task_fn": "Change the environments from the callback 'on_train_result'.",
    **dict.fromkeys(_DROPPED.split(), "RLlib has dropped it. Remove it."),
}
_MOVED_MODEL_KEYS = {
    **{f"post_fcnet_{end}": f"Use 'head_fcnet_{end}'." for end in ("hiddens", "activation")},
    **{f"head_fcnet_{end}": f"Use 'post_fcnet_{end}'." for end in ("hiddens", "activation")},
    "fcnet_weights_initializer": "Use 'fcnet_kernel_initializer'.",
    "use_attention": "Use 'use_lstm' over time, or the option 'attention_layers' over entities.",
    **dict.fromkeys(("dim", "framestack", "grayscale", "zero_mean"), _WRAP),
    "no_final_linear": "Remove it.",
    "custom_model": "Name a ModelV2 in 'model', and an RLModule in 'rl_module_spec'.",
}

CONFIG = Standings(
    honoured="""
    env env_config observation_space action_space clip_rewards normalize_actions clip_actions
    action_mask_key framework_str eager_tracing eager_max_retraces tf_session_args
    local_tf_session_args enable_tf1_exec_eagerly enable_rl_module_and_learner
    enable_env_runner_and_connector_v2 algo_class seed log_level log_sys_usage

    placement_strategy num_gpus _fake_gpus num_cpus_for_main_process
    custom_resources_for_main_process extra_python_environs_for_driver
    extra_python_environs_for_worker

    env_runner_cls num_env_runners create_local_env_runner create_env_on_local_worker
    num_envs_per_env_runner gym_env_vectorize_mode num_cpus_per_env_runner num_gpus_per_env_runner
    custom_resources_per_env_runner validate_env_runners_after_construction
    max_requests_in_flight_per_env_runner sample_timeout_s use_env_runner_state_server
    env_runner_state_server_max_concurrency episode_lookback_horizon rollout_fragment_length
    batch_mode compress_observations explore exploration_config fake_sampler count_steps_by
    broadcast_env_runner_states _dont_auto_sync_env_runner_states

    policies policy_mapping_fn policies_to_train algorithm_config_overrides_per_module model
    _model_config _rl_module_spec _disable_action_flattening
    _disable_initialize_loss_from_dummy_batch _tf_policy_handles_more_than_one_loss

    num_learners num_gpus_per_learner num_cpus_per_learner custom_resources_per_learner
    num_aggregator_actors_per_learner max_requests_in_flight_per_aggregator_actor local_gpu_idx
    max_requests_in_flight_per_learner never_skip_update _learner_class _learner_connector
    add_default_connectors_to_learner_pipeline learner_config_dict torch_compile_learner
    torch_compile_learner_what_to_compile torch_compile_learner_dynamo_backend
    torch_compile_learner_dynamo_mode torch_ddp_kwargs torch_skip_nan_gradients log_gradients
    _torch_grad_scaler_class _torch_lr_scheduler_classes simple_optimizer

    gamma lr lr_schedule grad_clip grad_clip_by train_batch_size _train_batch_size_per_learner
    num_epochs minibatch_size shuffle_batch_per_epoch use_critic use_gae lambda_ use_kl_loss
    kl_coeff kl_target vf_loss_coeff entropy_coeff entropy_coeff_schedule clip_param vf_clip_param

    vtrace vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold learner_queue_size
    learner_queue_timeout timeout_s_sampler_manager broadcast_interval num_gpu_loader_threads
    _env_runners_only _skip_learners num_multi_gpu_tower_stacks minibatch_buffer_size
    replay_proportion replay_buffer_num_slots opt_type decay momentum epsilon _separate_vf_optimizer
    _lr_vf use_circular_buffer circular_buffer_num_batches circular_buffer_iterations_per_batch
    simple_queue_size target_network_update_freq tau

    num_steps_sampled_before_learning_starts store_buffer_in_checkpoints replay_buffer_config
    num_atoms v_min v_max dueling double_q n_step training_intensity td_error_loss_fn burn_in_len
    twin_q initial_alpha target_entropy actor_lr critic_lr alpha_lr

    callbacks_class callbacks_on_algorithm_init callbacks_on_env_runners_recreated
    callbacks_on_checkpoint_loaded callbacks_on_environment_created callbacks_on_episode_created
    callbacks_on_episode_start callbacks_on_episode_step callbacks_on_episode_end
    callbacks_on_evaluate_start callbacks_on_evaluate_end callbacks_on_sample_end
    callbacks_on_train_result

    evaluation_interval evaluation_duration evaluation_duration_unit evaluation_sample_timeout_s
    evaluation_auto_duration_min_env_steps_per_sample
    evaluation_auto_duration_max_env_steps_per_sample evaluation_parallel_to_training
    evaluation_unhealthy_workers_timeout_s evaluation_error_after_n_consecutive_skips
    evaluation_force_reset_envs_before_iteration evaluation_config evaluation_num_env_runners
    custom_evaluation_function

    keep_per_episode_custom_metrics metrics_episode_collection_timeout_s
    metrics_num_episodes_for_smoothing min_time_s_per_iteration min_train_timesteps_per_iteration
    min_sample_timesteps_per_iteration stats_cls_lookup export_native_model_files
    checkpoint_trainable_policies_only

    restart_failed_env_runners ignore_env_runner_failures max_num_env_runner_restarts
    delay_between_env_runner_restarts_s restart_failed_sub_environments
    num_consecutive_env_runner_failures_tolerance env_runner_health_probe_timeout_s
    env_runner_restore_timeout_s _validate_config
    """,
    without_meaning={
        "RLlib keeps its own state there.": """
            _is_frozen _is_online _is_atari _prior_exploration_config _per_module_overrides
            in_evaluation""",
        "Every step is checked, and packed with no preprocessor, filter or connector.": """
            disable_env_checking preprocessor_pref _disable_preprocessor_api
            update_worker_filter_stats use_worker_filter_stats merge_env_runner_states
            sync_filters_on_rollout_workers_timeout_s
            add_default_connectors_to_env_to_module_pipeline
            add_default_connectors_to_module_to_env_pipeline""",
        "Every policy stays in memory, as each may act at any step.": """
            policy_map_capacity policy_states_are_swappable""",
        "They tune something that is refused.": """
            torch_compile_worker_dynamo_backend torch_compile_worker_dynamo_mode sigma0
            timeout_s_aggregator_manager ope_split_batch_by_episode

            offline_data_class input_read_method input_read_method_kwargs input_read_schema
            input_read_episodes input_read_sample_batches input_read_batch_size input_filesystem
            input_filesystem_kwargs input_compress_columns input_spaces_jsonable input_config
            materialize_data materialize_mapped_data map_batches_kwargs iter_batches_kwargs
            ignore_final_observation prelearner_class prelearner_buffer_class
            prelearner_buffer_kwargs prelearner_module_synch_period
            prelearner_use_recorded_module_states dataset_num_iters_per_learner
            actions_in_input_normalized postprocess_inputs shuffle_buffer_size offline_sampling
            output_config output_compress_columns output_max_file_size output_max_rows_per_file
            output_write_remaining_data output_write_method output_write_method_kwargs
            output_filesystem output_filesystem_kwargs output_write_episodes

            offline_evaluation_type offline_eval_runner_class offline_loss_for_module_fn
            offline_evaluation_duration offline_evaluation_parallel_to_training
            offline_evaluation_timeout_s num_cpus_per_offline_eval_runner
            num_gpus_per_offline_eval_runner custom_resources_per_offline_eval_runner
            restart_failed_offline_eval_runners ignore_offline_eval_runner_failures
            max_num_offline_eval_runner_restarts offline_eval_runner_restore_timeout_s
            max_requests_in_flight_per_offline_eval_runner offline_eval_batch_size_per_runner
            validate_offline_eval_runners_after_construction dataset_num_iters_per_eval_runner
            offline_eval_runner_health_probe_timeout_s offline_eval_rl_module_inference_only
            broadcast_offline_eval_runner_states callbacks_on_offline_eval_runners_recreated
            callbacks_on_evaluate_offline_start callbacks_on_evaluate_offline_end""",
    },
    refusals=(
        Refusal(
            "observation_filter",
            "The model standardises numbers by itself, which is what 'MeanStdFilter' asks for.",
        ),
        Refusal("observation_fn _env_to_module_connector _module_to_env_connector", _WRAP),
        Refusal(
            """input_ output off_policy_estimation_methods offline_evaluation_interval
            num_offline_eval_runners""",
            "Offline data cannot hold packed observations.",
        ),
        Refusal("remote_worker_envs remote_env_batch_wait_ms", _IN_PROCESS),
        Refusal("render_env", "Use `rllib-ext evaluate --video`."),
        Refusal("sample_collector", "The fast sampler takes its place."),
        Refusal("sampler_perf_stats_ema_coef", "Timings are plain means."),
        Refusal("_use_msgpack_checkpoints", "msgpack cannot store nested spaces."),
        Refusal("episodes_to_numpy", "Episodes are made from columns."),
        Refusal("torch_compile_worker", "Workers already run a compiled graph."),
        Refusal("optimizer", "Give a 'learner_class', or on ModelV2 a policy class, with its own."),
        Refusal("target_worker_clipping", _UNREAD),
        Refusal("use_critic", _UNREAD, algorithms=_ASYNC),
        *(
            Refusal(name, advice, harmless=(None,))
            for name, advice in FORMER.items()
            if name != "optimization"
        ),
        # On the ModelV2 stack.
        Refusal("_model_config _rl_module_spec", "Use 'model'.", OLD),
        Refusal("num_gpus_per_learner local_gpu_idx", "Use 'num_gpus'.", OLD),
        Refusal("num_learners", "Use 'num_gpus'.", OLD, harmless=(0,), even_default=True),
        Refusal("_train_batch_size_per_learner", "Use 'train_batch_size'.", OLD),
        Refusal("grad_clip_by", "It always clips by the global norm.", OLD),
        Refusal(
            "shuffle_batch_per_epoch", "It always shuffles PPO's minibatches, and no others.", OLD
        ),
        Refusal(
            "target_network_update_freq", "It is 'num_epochs' times 'minibatch_buffer_size'.", OLD
        ),
        Refusal(
            """callbacks_on_environment_created callbacks_on_episode_created
            callbacks_on_episode_start callbacks_on_episode_step callbacks_on_episode_end
            callbacks_on_sample_end""",
            "Pass a callbacks class.",
            OLD,
        ),
        Refusal(
            """_learner_class _learner_connector add_default_connectors_to_learner_pipeline
            learner_config_dict num_cpus_per_learner custom_resources_per_learner never_skip_update
            num_aggregator_actors_per_learner algorithm_config_overrides_per_module
            torch_compile_learner torch_ddp_kwargs torch_skip_nan_gradients log_gradients
            _torch_grad_scaler_class _torch_lr_scheduler_classes use_circular_buffer
            circular_buffer_num_batches circular_buffer_iterations_per_batch simple_queue_size
            _env_runners_only _skip_learners""",
            "It is for the RLModule stack.",
            OLD,
        ),
        # On the RLModule stack.
        Refusal("num_gpus", "Use 'num_gpus_per_learner'.", NEW, harmless=(0,), even_default=True),
        Refusal("compress_observations", "Packed observations are already small.", NEW),
        Refusal("lr_schedule", "Give 'lr' a schedule of [step, value] pairs.", NEW),
        Refusal("entropy_coeff_schedule", "Give 'entropy_coeff' a schedule.", NEW),
        Refusal(
            "exploration_config", "Use 'epsilon', a schedule of [step, value] pairs.", NEW, "DQN"
        ),
        Refusal(
            "exploration_config",
            "Actions are sampled unless 'explore' is false.",
            NEW,
            f"PPO SAC {_ASYNC}",
        ),
        Refusal("use_gae", "Set 'lambda_' to 1 for plain returns.", NEW, "PPO"),
        Refusal("use_gae lambda_ vtrace", "It always uses V-trace.", NEW, _ASYNC),
        Refusal(
            "opt_type decay momentum epsilon _separate_vf_optimizer _lr_vf",
            "It always uses one Adam.",
            NEW,
            _ASYNC,
        ),
        Refusal(
            """_fake_gpus fake_sampler extra_python_environs_for_driver
            extra_python_environs_for_worker export_native_model_files
            checkpoint_trainable_policies_only num_multi_gpu_tower_stacks minibatch_buffer_size
            replay_proportion""",
            "It is for the ModelV2 stack.",
            NEW,
        ),
        # For DQN and SAC.
        Refusal(
            "num_epochs minibatch_size shuffle_batch_per_epoch",
            "Each batch is learned from once. Use 'train_batch_size' and 'training_intensity'.",
            algorithms=_REPLAYING,
        ),
        Refusal(
            "hiddens",
            "Use 'head_fcnet_hiddens' in 'model_config'.",
            harmless=([],),
            even_default=True,
        ),
        Refusal("noisy categorical_distribution_temperature", "Use 'epsilon' to explore."),
        Refusal("adam_epsilon before_learn_on_batch", "Give a 'learner_class' that does it."),
        Refusal("optimization", FORMER["optimization"], even_default=True),
        Refusal(
            "q_model_config policy_model_config",
            "Use 'model_config', which holds for the actor and the critics.",
            even_default=True,
        ),
        Refusal("_deterministic_loss _use_beta_distribution", _UNREAD),
    ),
)

_NO_CNN = "An image gets a network of its own size. The option 'encoders' replaces it."
#: The keys of `model`, and of `model_config`. For APPO and IMPALA, they are PPO's.
MODEL = Standings(
    honoured="""
    fcnet_hiddens fcnet_activation free_log_std vf_share_layers use_lstm max_seq_len lstm_cell_size
    lstm_use_prev_action lstm_use_prev_reward

    post_fcnet_hiddens post_fcnet_activation no_final_linear custom_model custom_model_config
    custom_action_dist _disable_action_flattening

    fcnet_kernel_initializer fcnet_kernel_initializer_kwargs fcnet_bias_initializer
    fcnet_bias_initializer_kwargs fcnet_use_layernorm head_fcnet_hiddens head_fcnet_activation
    head_fcnet_kernel_initializer head_fcnet_kernel_initializer_kwargs head_fcnet_bias_initializer
    head_fcnet_bias_initializer_kwargs head_fcnet_use_layernorm log_std_clip_param
    lstm_kernel_initializer lstm_kernel_initializer_kwargs lstm_bias_initializer
    lstm_bias_initializer_kwargs fusionnet_hiddens fusionnet_activation fusionnet_kernel_initializer
    fusionnet_kernel_initializer_kwargs fusionnet_bias_initializer fusionnet_bias_initializer_kwargs
    """,
    without_meaning={"Every step is checked.": "always_check_shapes _disable_preprocessor_api"},
    refusals=(
        Refusal(
            """conv_filters conv_activation conv_kernel_initializer conv_kernel_initializer_config
            conv_kernel_initializer_kwargs conv_bias_initializer conv_bias_initializer_config
            conv_bias_initializer_kwargs conv_transpose_kernel_initializer
            conv_transpose_kernel_initializer_config conv_transpose_bias_initializer
            conv_transpose_bias_initializer_config""",
            _NO_CNN,
        ),
        Refusal(
            """fcnet_weights_initializer fcnet_weights_initializer_config fcnet_bias_initializer
            fcnet_bias_initializer_config post_fcnet_weights_initializer
            post_fcnet_weights_initializer_config post_fcnet_bias_initializer
            post_fcnet_bias_initializer_config lstm_weights_initializer
            lstm_weights_initializer_config lstm_bias_initializer lstm_bias_initializer_config
            encoder_latent_dim log_std_clip_param lstm_use_prev_action_reward
            _use_default_native_models""",
            _UNREAD,
            OLD,
        ),
        Refusal(
            """use_attention attention_num_transformer_units attention_dim attention_num_heads
            attention_head_dim attention_memory_inference attention_memory_training
            attention_position_wise_mlp_dim attention_init_gru_gate_bias
            attention_use_n_prev_actions attention_use_n_prev_rewards""",
            _MOVED_MODEL_KEYS["use_attention"],
        ),
        Refusal("_time_major", "Sequences are always laid out by batch first."),
        Refusal(
            "dim framestack grayscale zero_mean custom_preprocessor",
            "Wrap the environment, as in Gymnasium's AtariPreprocessing and FrameStackObservation.",
            harmless=(False,),
        ),
        Refusal(
            """head_fcnet_kernel_initializer head_fcnet_kernel_initializer_kwargs
            head_fcnet_bias_initializer head_fcnet_bias_initializer_kwargs""",
            "Only DQN reads it.",
            algorithms="PPO SAC",
        ),
        Refusal(
            "head_fcnet_use_layernorm free_log_std log_std_clip_param vf_share_layers",
            "Only PPO, APPO and IMPALA read it.",
            algorithms=_REPLAYING,
        ),
        Refusal(
            """fusionnet_hiddens fusionnet_activation fusionnet_kernel_initializer
            fusionnet_kernel_initializer_kwargs fusionnet_bias_initializer
            fusionnet_bias_initializer_kwargs""",
            "Only SAC reads it.",
            algorithms="PPO DQN",
        ),
        Refusal("use_lstm", "SAC has no memory. PPO, APPO, IMPALA and DQN do.", algorithms="SAC"),
    ),
)
