# A shrunken Conformer, for tests.
model: Conformer
model_conf: {ctc_weight: 0.3, lsm_weight: 0.1, length_normalized_loss: false}
encoder: ConformerEncoder
encoder_conf: {output_size: 32, attention_heads: 2, linear_units: 64, num_blocks: 2, input_layer: conv2d, pos_enc_layer_type: rel_pos, selfattention_layer_type: rel_selfattn, activation_type: swish, macaron_style: true, use_cnn_module: true, cnn_module_kernel: 15}
decoder: TransformerDecoder
decoder_conf: {attention_heads: 2, linear_units: 64, num_blocks: 2}
frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 1, lfr_n: 1}
specaug: SpecAug
specaug_conf: {apply_time_warp: true, time_warp_window: 5, freq_mask_width_range: [0, 30], num_freq_mask: 2, time_mask_width_range: [0, 40], num_time_mask: 2}
tokenizer: CharTokenizer
tokenizer_conf: {token_list: '${oc.env:ASSETS}/tokens.txt', unk_symbol: <unk>}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: AudioDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: EspnetStyleBatchSampler, batch_type: length, batch_size: 3000, shuffle: true, num_workers: 0}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2}
