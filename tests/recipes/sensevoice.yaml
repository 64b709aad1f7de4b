# A shrunken SenseVoiceSmall, for tests.
model: SenseVoiceSmall
model_conf: {length_normalized_loss: true, sos: 1, eos: 2, ignore_id: -1}
encoder: SenseVoiceEncoderSmall
encoder_conf: {output_size: 32, attention_heads: 2, linear_units: 64, num_blocks: 2, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm, tp_blocks: 1}
frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}
specaug: SpecAugLFR
specaug_conf: {apply_time_warp: false, freq_mask_width_range: [0, 30], lfr_rate: 6, num_freq_mask: 1, time_mask_width_range: [0, 12], num_time_mask: 1}
tokenizer: SentencepiecesTokenizer
tokenizer_conf: {bpemodel: '${oc.env:ASSETS}/sensevoice.model'}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: SenseVoiceCTCDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: BatchSampler, batch_type: token, batch_size: 3000, sort_size: 1024, shuffle: true, num_workers: 0}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2}
