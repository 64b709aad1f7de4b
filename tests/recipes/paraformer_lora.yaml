# A shrunken Paraformer, for tests.
model: Paraformer
model_conf: {ctc_weight: 0.0, lsm_weight: 0.1, length_normalized_loss: true, predictor_weight: 1.0, predictor_bias: 1, sampling_ratio: 0.75}
encoder: SANMEncoder
encoder_conf: {output_size: 32, attention_heads: 2, linear_units: 64, num_blocks: 2, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm, lora_list: [q, k, v, o], lora_rank: 4, lora_alpha: 16, lora_dropout: 0.05}
decoder: ParaformerSANMDecoder
decoder_conf: {attention_heads: 2, linear_units: 64, num_blocks: 2, att_layer_num: 2, kernel_size: 11, sanm_shfit: 0, lora_list: [q, k, v, o], lora_rank: 4, lora_alpha: 16, lora_dropout: 0.05}
predictor: CifPredictorV2
predictor_conf: {idim: 32, threshold: 1.0, l_order: 1, r_order: 1, tail_threshold: 0.45}
lora_only: true
lora_bias: none
frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}
tokenizer: CharTokenizer
tokenizer_conf: {token_list: '${oc.env:ASSETS}/tokens.txt', unk_symbol: <unk>}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: AudioDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: BatchSampler, batch_type: token, batch_size: 3000, sort_size: 1024, shuffle: true, num_workers: 0}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2}
