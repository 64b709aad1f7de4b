# A shrunken FunASRNano, for tests.
model: FunASRNano
model_conf: {lsm_weight: 0.1, length_normalized_loss: true}
audio_encoder: SenseVoiceEncoderSmall
audio_encoder_conf: {output_size: 32, attention_heads: 2, linear_units: 64, num_blocks: 2, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm, tp_blocks: 1, freeze: true}
llm: Qwen3
llm_conf: {init_param_path: '${oc.env:ASSETS}/llm', llm_dtype: fp32, freeze: false}
audio_adaptor: Transformer
audio_adaptor_conf: {downsample_rate: 1, ffn_dim: 64, llm_dim: 32, encoder_dim: 32, n_layer: 1, attention_heads: 2, use_low_frame_rate: true, freeze: true}
frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}
tokenizer: HuggingfaceTokenizer
tokenizer_conf: {init_param_path: '${oc.env:ASSETS}/llm'}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: FunASR
dataset_conf: {index_ds: FunASR, batch_sampler: BatchSampler, batch_type: token, batch_size: 3000, sort_size: 1024, shuffle: true, num_workers: 0}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2}
