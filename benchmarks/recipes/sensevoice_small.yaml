# The shape of the released SenseVoiceSmall: 234M parameters.
# benchmarks/released.py gives it a corpus and a tokenizer. `width` and `inner` shrink it, and keep every layer.
width: 512
inner: 2048
model: SenseVoiceSmall
model_conf: {length_normalized_loss: true, sos: 1, eos: 2, ignore_id: -1}

encoder: SenseVoiceEncoderSmall
encoder_conf: {output_size: '${width}', attention_heads: 4, linear_units: '${inner}', num_blocks: 50, tp_blocks: 20, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm, dropout_rate: 0.1, positional_dropout_rate: 0.1, attention_dropout_rate: 0.1}

frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}
specaug: SpecAugLFR
specaug_conf: {apply_time_warp: false, freq_mask_width_range: [0, 30], lfr_rate: 6, num_freq_mask: 1, time_mask_width_range: [0, 12], num_time_mask: 1}

tokenizer: SentencepiecesTokenizer

optim: adamw
optim_conf: {lr: 0.0002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 1000}

dataset: SenseVoiceCTCDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: BatchSampler, batch_type: token, batch_size: 6000, sort_size: 1024, shuffle: true, num_workers: 0}

train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 1, log_interval: 1, keep_nbest_models: 1, avg_nbest_model: 1}
