# The shape of the released Fun-ASR-Nano, without its CTC branch, which training does not run: 830M parameters.
# As in FunASR's own fine-tuning script, only the LLM is trained. benchmarks/released.py gives it a corpus and that LLM.
model: FunASRNano
model_conf: {lsm_weight: 0.1, length_normalized_loss: true}

audio_encoder: SenseVoiceEncoderSmall
audio_encoder_conf: {output_size: 512, attention_heads: 4, linear_units: 2048, num_blocks: 50, tp_blocks: 20, kernel_size: 11, sanm_shfit: 0, input_layer: pe, selfattention_layer_type: sanm, freeze: true}

audio_adaptor: Transformer
audio_adaptor_conf: {downsample_rate: 1, ffn_dim: 2048, llm_dim: 1024, encoder_dim: 512, n_layer: 2, use_low_frame_rate: true, freeze: true}

llm: Qwen3
llm_conf: {llm_dtype: fp32, freeze: false}

frontend: WavFrontend
frontend_conf: {fs: 16000, window: hamming, n_mels: 80, frame_length: 25, frame_shift: 10, lfr_m: 7, lfr_n: 6}

tokenizer: HuggingfaceTokenizer
tokenizer_conf: {init_param_path: '${llm_conf.init_param_path}'}

optim: adamw
optim_conf: {lr: 0.0002}
scheduler: warmuplr
scheduler_conf: {warmup_steps: 1000}

dataset: FunASR
dataset_conf: {index_ds: FunASR, batch_sampler: BatchSampler, batch_type: token, batch_size: 6000, sort_size: 1024, shuffle: true, num_workers: 0}

train_conf: {accum_grad: 1, grad_clip: 5, max_epoch: 1, log_interval: 1, keep_nbest_models: 1, avg_nbest_model: 1}
