# A shrunken FsmnKWSMT, for tests.
model: FsmnKWSMT
model_conf: {ctc_weight: 1.0}
encoder: FSMNMT
encoder_conf: {input_dim: 400, input_affine_dim: 32, fsmn_layers: 2, linear_dim: 32, proj_dim: 16, lorder: 10, rorder: 2, lstride: 1, rstride: 1, output_affine_dim: 32, output_dim: 14, use_softmax: false, output_dim2: 4}
frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 5, lfr_n: 3}
tokenizer: [CharTokenizer, CharTokenizer]
tokenizer_conf: [{token_list: null, unk_symbol: <unk>}, {token_list: null, unk_symbol: <unk>}]
token_lists: ['${oc.env:ASSETS}/tokens.txt', '${oc.env:ASSETS}/tokens2.txt']
ctc_conf: {ctc_type: builtin, reduce: true, ignore_nan_grad: true, extra_linear: false}
optim: adam
optim_conf: {lr: 0.002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
dataset: KwsMTDataset
dataset_conf: {index_ds: IndexDSJsonl, batch_sampler: EspnetStyleBatchSampler, batch_type: length, batch_size: 3000, shuffle: true, num_workers: 0}
train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 2, log_interval: 10, keep_nbest_models: 2, avg_nbest_model: 2, avg_keep_nbest_models_type: loss}
