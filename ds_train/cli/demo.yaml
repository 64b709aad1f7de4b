# A tiny Paraformer for the demo's synthetic vowels, in FunASR's recipe format.
model: Paraformer
model_conf: {ctc_weight: 0.3, lsm_weight: 0.1, predictor_weight: 1.0, predictor_bias: 1, sampling_ratio: 0.0}

encoder: SANMEncoder
encoder_conf: {output_size: 64, attention_heads: 2, linear_units: 128, num_blocks: 2, kernel_size: 5, input_layer: pe}

decoder: ParaformerSANMDecoder
decoder_conf: {attention_heads: 2, linear_units: 128, num_blocks: 1, att_layer_num: 1, kernel_size: 5}

predictor: CifPredictorV2
predictor_conf: {idim: 64, threshold: 1.0, l_order: 1, r_order: 1, tail_threshold: 0.45}

frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 40, frame_length: 25, frame_shift: 10, lfr_m: 5, lfr_n: 4}

tokenizer: CharTokenizer
tokenizer_conf: {unk_symbol: <unk>}

optim: adam
optim_conf: {lr: 0.003}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 50}

dataset: AudioDataset
dataset_conf: {batch_sampler: EspnetStyleBatchSampler, batch_type: length, batch_size: 1500, num_workers: 1}

train_conf: {grad_clip: 5, max_epoch: 8, log_interval: 1000, keep_nbest_models: 3, avg_nbest_model: 3}
