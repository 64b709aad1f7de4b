# A shrunken LLMASR2, for tests.
# Needs transformers 4, and stand_in_encoder.py as remote_code.
model: LLMASR2
model_conf: {lsm_weight: 0.1, length_normalized_loss: true}
audio_encoder: StandInEncoder
audio_encoder_conf: {stride: 4, freeze: true}
llm: Qwen3
llm_conf: {freeze: true, init_param_path: '${oc.env:ASSETS}/llm'}
audio_adaptor: Transformer
audio_adaptor_conf: {downsample_rate: 2, ffn_dim: 64, llm_dim: 32, encoder_dim: 32, n_layer: 0}
frontend: WhisperFrontend
frontend_conf: {fs: 16000, n_mels: 80, do_pad_trim: true, permute: false}
tokenizer: HuggingfaceTokenizer
tokenizer_conf: {init_param_path: '${oc.env:ASSETS}/llm'}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: OpenAIDataset
dataset_conf: {index_ds: OpenAIIndexDSJsonl, batch_sampler: BatchSampler, batch_type: example, batch_size: 2, shuffle: true, num_workers: 0, audio_adaptor_downsample_rate: '${audio_adaptor_conf.downsample_rate}', audio_encoder_downsample_rate: 4}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2}
