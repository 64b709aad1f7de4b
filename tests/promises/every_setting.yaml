# Every setting of docs/settings.md, laid over the recipe beside it. Those that tones.yaml sets are not repeated.
defaults: [tones, _self_]

output_dir: exp
init_param: initial.pt
init_token_list: corpus/tokens.txt
scope_map: [encoder., encoder.]
excludes: [ctc]
ignore_init_mismatch: false
freeze_param: [decoder.embed]
lora_only: false
lora_bias: none
backend: gloo
enable_tf32: false
cudnn_enabled: true
cudnn_benchmark: false
cudnn_deterministic: true
trust_remote_code: false
remote_code: model
use_deepspeed: true
deepspeed_config: zero1
use_fsdp: false

train_conf:
  accum_grad: 2
  grad_clip_type: 2.0
  loss_weighting: weight
  use_fp16: false
  use_bf16: false
  fast: false
  activation_checkpointing: true
  use_deepspeed: true
  deepspeed_config: zero1
  use_fsdp: false
  validate_interval: 100
  save_checkpoint_interval: 100
  keep_nbest_models: 3
  early_stopping_patience: 2
  decode: true
  decode_max_utterances: 2
  decode_batch_size: 2
  resume: true
  effective_save_name_excludes: [decoder.embed]
  timeout: 600.0
  reset_gpu_cache: true
  profile: false
  tensorboard_all_ranks: true
  hooks: []
  use_wandb: false
  wandb_project: project
  wandb_team: team
  wandb_exp_name: name
  wandb_token: null
  find_unused_parameters: true
  use_ddp: false
  avg_checkpoint_interval: 1
  best_model_criterion: [[valid, acc, max]]
  val_scheduler_criterion: [valid, acc]
  disable_gpu_cache: true

dataset_conf:
  index_ds: IndexDSJsonl
  batch_size_sample_max: 100
  sort_size: 1024
  shuffle: false
  drop_last: false
  data_split_num: 2
  min_source_length: 1
  min_target_length: 1
  max_target_length: 100
  max_token_length: 200
  length_scale_source: 1.0
  max_bad_fraction: 0.1
  prefetch_factor: 3
  pin_memory: false
  dataloader: DataloaderMapStyle
