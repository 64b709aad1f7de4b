"""`train_conf.cuda_graphs`: replays a model's stacks of blocks from CUDA graphs, which saves the host's launches."""
