# A small SenseVoice for the connected-digit corpus, in FunASR's own recipe format.
# Give the manifests, tokenizer_conf.bpemodel and output_dir as ++overrides.
model: SenseVoiceSmall
model_conf: {length_normalized_loss: true, sos: 1, eos: 2, ignore_id: -1}

encoder: SenseVoiceEncoderSmall
encoder_conf: {output_size: 96, attention_heads: 4, linear_units: 384, num_blocks: 3, tp_blocks: 1, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm}

frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}

tokenizer: SentencepiecesTokenizer

optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}

dataset: SenseVoiceCTCDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: BatchSampler, batch_type: token, batch_size: 3000, sort_size: 1024, shuffle: true, num_workers: 0}

train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 6, log_interval: 100, keep_nbest_models: 3, avg_nbest_model: 2}
