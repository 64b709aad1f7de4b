# A shrunken SanmKWSStreaming, for tests.
model: SanmKWSStreaming
model_conf: {ctc_weight: 1.0}
encoder: SANMEncoderChunkOpt
encoder_conf: {output_size: 32, attention_heads: 2, linear_units: 64, num_blocks: 2, kernel_size: 11, sanm_shfit: 0, input_layer: pe_online, selfattention_layer_type: sanm, chunk_size: [16, 20], stride: [8, 10], pad_left: [4, 5], encoder_att_look_back_factor: [0, 0], decoder_att_look_back_factor: [0, 0]}
frontend: WavFrontendOnline
frontend_conf: {fs: 16000, window: hamming, n_mels: 40, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}
tokenizer: CharTokenizer
tokenizer_conf: {token_list: '${oc.env:ASSETS}/tokens.txt', unk_symbol: <unk>}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: AudioDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: EspnetStyleBatchSampler, batch_type: length, batch_size: 3000, shuffle: true, num_workers: 0}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2, avg_keep_nbest_models_type: loss}
