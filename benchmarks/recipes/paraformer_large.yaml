# The shape of the released Paraformer-large: 220M parameters, with a list of 8,404 tokens.
# benchmarks/released.py gives it a corpus and a tokenizer. `width` and `inner` shrink it, and keep every layer.
width: 512
inner: 2048
model: Paraformer
model_conf: {ctc_weight: 0.0, lsm_weight: 0.1, length_normalized_loss: true, predictor_weight: 1.0, predictor_bias: 1, sampling_ratio: 0.75}

encoder: SANMEncoder
encoder_conf: {output_size: '${width}', attention_heads: 4, linear_units: '${inner}', num_blocks: 50, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm, dropout_rate: 0.1, positional_dropout_rate: 0.1, attention_dropout_rate: 0.1}

decoder: ParaformerSANMDecoder
decoder_conf: {attention_heads: 4, linear_units: '${inner}', num_blocks: 16, att_layer_num: 16, kernel_size: 11, sanm_shfit: 0, dropout_rate: 0.1, positional_dropout_rate: 0.1, self_attention_dropout_rate: 0.1, src_attention_dropout_rate: 0.1}

predictor: CifPredictorV2
predictor_conf: {idim: '${width}', threshold: 1.0, l_order: 1, r_order: 1, tail_threshold: 0.45}

frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}
specaug: SpecAugLFR
specaug_conf: {apply_time_warp: false, freq_mask_width_range: [0, 30], lfr_rate: 6, num_freq_mask: 1, time_mask_width_range: [0, 12], num_time_mask: 1}

tokenizer: CharTokenizer
tokenizer_conf: {unk_symbol: <unk>, split_with_space: false}
normalize: null

optim: adam
optim_conf: {lr: 0.0002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 1000}

dataset: AudioDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: BatchSampler, batch_type: token, batch_size: 6000, sort_size: 1024, shuffle: true, num_workers: 0}

train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 1, log_interval: 1, keep_nbest_models: 1, avg_nbest_model: 1}
