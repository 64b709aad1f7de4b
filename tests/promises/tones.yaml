# A Transformer of a few thousand weights. It has no randomness and trains by SGD, so rounding errors stay small.
model: Transformer
model_conf: {ctc_weight: 0.3, lsm_weight: 0.1, length_normalized_loss: true}

encoder: TransformerEncoder
encoder_conf:
  output_size: 8
  attention_heads: 2
  linear_units: 8
  num_blocks: 1
  input_layer: linear
  dropout_rate: 0.0
  positional_dropout_rate: 0.0

decoder: TransformerDecoder
decoder_conf: {attention_heads: 2, linear_units: 8, num_blocks: 1, dropout_rate: 0.0, positional_dropout_rate: 0.0}

frontend: WavFrontend
frontend_conf: {fs: 16000, n_mels: 8, lfr_m: 1, lfr_n: 1, dither: 0.0, cmvn_file: corpus/am.mvn}

tokenizer: CharTokenizer
tokenizer_conf: {token_list: corpus/tokens.txt, unk_symbol: <unk>}

optim: sgd
optim_conf: {lr: 0.01, momentum: 0.9}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 2}

train_data_set_list: corpus/train.jsonl
valid_data_set_list: corpus/val.jsonl
dataset: AudioDataset
dataset_conf:
  batch_sampler: EspnetStyleBatchSampler
  batch_type: length
  batch_size: 50
  max_source_length: 100
  num_workers: 0

device: cpu
seed: 3
train_conf: {max_epoch: 2, grad_clip: 5, log_interval: 1, avg_nbest_model: 2, avg_keep_nbest_models_type: loss}
