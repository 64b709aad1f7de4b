"""`train_conf.compile`. Generating code takes a minute for a model, so most tests trace it and run torch's kernels."""

from functools import cache, partial

import pytest
import torch

import ds_train
from ds_train.utils import torch_internals
from tests.backends.funasr.test_families import FAMILIES, family_recipe, in_fp32_without_dropout
from tests.support.processes import cli, command_line, run
from tests.support.runs import PLAIN_SGD, assert_close, recipe, weights

COMPILE = "++train_conf.compile=true"
ONCE = (*PLAIN_SGD, "++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=0")


def compiling_with(backend, command, *arguments):
    """Returns how many graphs were made, how many of those for validation, and where graphs were broken."""
    from torch._dynamo.utils import counters

    with_gradients = []

    def counting(graph, inputs):
        with_gradients.append(torch.is_grad_enabled())
        return backend(graph, inputs, len(with_gradients))

    torch.compile = partial(torch.compile, backend=counting)
    try:
        command(*arguments)
    except SystemExit as ending:
        assert not ending.code
    return len(with_gradients), with_gradients.count(False), list(counters["graph_break"])


class ManyRuns:
    """Makes runs in one process, so that a kind of block that several families have is traced only once."""

    def __init__(self):
        self.graphs = 0
        self.calls = 0
        self._command = in_fp32_without_dropout
        self._compile = torch.compile
        torch.compile = self._compile_by_tracing

    def train(self, *arguments):
        """Return how often a compiled graph ran, and where graphs were broken."""
        from torch._dynamo.utils import counters

        counters.clear()
        self.calls = 0
        command, self._command = self._command, command_line  # the first run's patches stay
        with pytest.raises(SystemExit, match=r"^0$"):
            command(*arguments)
        return self.calls, list(counters["graph_break"])

    def _compile_by_tracing(self, function, **options):
        torch._dynamo.config.recompile_limit += self.graphs  # those of earlier runs must not use up this run's limit
        return self._compile(function, backend=self._trace, **options)

    def _trace(self, graph, inputs):
        traced = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1

        def counted(*arguments):
            self.calls += 1
            return traced(*arguments)

        return counted


runs_of_this_process = cache(ManyRuns)


def train_beside_other_families(*arguments):
    return runs_of_this_process().train(*arguments)


def untouched(graph, inputs, number):
    return graph


def deeper(name, blocks):
    if "nano" in name:
        return [f"++audio_adaptor_conf.n_layer={blocks}"]
    if "fsmn" in name or "llm" in name:
        return []
    return [f"++encoder_conf.num_blocks={blocks}"]


def assert_same_update(folder):
    def learnt(label):
        saved = weights(folder / label / "model.pt")
        return torch.cat([x.flatten() for key, x in saved.items() if "running_" not in key and "tracked" not in key])

    assert weights(folder / "compiled/model.pt").keys() == weights(folder / "plain/model.pt").keys()
    update = learnt("plain") - learnt("start")
    assert update.abs().max() > 1e-3
    assert (learnt("compiled") - learnt("plain")).norm() < 1e-3 * update.norm()


def train_plainly(warm, arguments_for):
    unchanged = ("++optim_conf.lr=0.0", "++train_conf.max_steps=1")
    warm.run(train_beside_other_families, *arguments_for("start"), *unchanged).ok()
    warm.run(train_beside_other_families, *arguments_for("plain")).ok()


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_learns_the_same_weights_compiled(warm, tmp_path, families, name):
    def arguments_for(label):
        return family_recipe(families, tmp_path / label, name, *ONCE, *deeper(name, 3))

    train_plainly(warm, arguments_for)
    compiled = warm.run(train_beside_other_families, *arguments_for("compiled"), COMPILE)
    calls, breaks = compiled.value
    assert "compiling failed" not in compiled.output
    assert calls > 0
    assert breaks == []
    assert_same_update(tmp_path)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("paraformer", ["++decoder_conf={num_blocks:3,att_layer_num:3}", "++train_conf.fast=true"]),
        ("conformer", ["++decoder_conf.num_blocks=3", "++train_conf.activation_checkpointing=true"]),
    ],
)
def test_each_kind_of_block_is_compiled_once_for_all_blocks_and_shapes(tmp_path, corpus, name, options):
    """The small budget makes batches of many shapes, and some of one utterance."""
    settings = (*ONCE, *deeper(name, 12), *options, "++dataset_conf.batch_size=330", COMPILE)
    finished = run(compiling_with, untouched, command_line, *recipe(corpus, tmp_path, *settings, name=name))
    assert finished.value == (2, 0, [])
    assert "for 3 blocks (2 of 2)" in finished.output


@pytest.mark.matrix
def test_blocks_with_stochastic_depth_are_left_out_and_the_rest_compile_in_bf16(tmp_path, corpus):
    blocks = ("++encoder_conf={num_blocks:3,stochastic_depth_rate:0.3}", "++decoder_conf.num_blocks=3")
    arguments = recipe(corpus, tmp_path, *ONCE, *blocks, COMPILE, "++train_conf.use_bf16=true", name="conformer")
    finished = run(compiling_with, untouched, with_torchs_own_bf16, *arguments)
    assert finished.value == (1, 0, [])
    assert "compiling DecoderLayer for 3 blocks (1 of 1)" in finished.output


def with_torchs_own_bf16(*arguments):
    """Nothing is compiled while bf16 is emulated."""
    torch_internals.cpu_has_bf16 = lambda: True
    command_line(*arguments)


def with_cache_counts(*arguments):
    from torch._dynamo.utils import counters

    try:
        in_fp32_without_dropout(*arguments)
    except SystemExit as ending:
        assert not ending.code
    return counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]


@pytest.mark.matrix
def test_generated_code_learns_the_same_weights_and_a_resume_reuses_it(warm, tmp_path, corpus):
    def arguments_for(label, epochs=2):
        options = (*ONCE, *deeper("paraformer", 3), "++decoder_conf={num_blocks:1,att_layer_num:1}")
        return recipe(corpus, tmp_path / label, *options, f"++train_conf.max_epoch={epochs}", name="paraformer")

    def compile_for(epochs):
        options = (COMPILE, "++train_conf.fast=true", "--deepspeed_config=zero2")
        cache = {"DS_TRAIN_CACHE": str(tmp_path / "cache")}
        return run(with_cache_counts, *arguments_for("compiled", epochs), *options, env=cache).value

    train_plainly(warm, arguments_for)
    assert compile_for(1) == (2, 0), "a forward and a backward, for seven shapes"
    assert compile_for(2) == (0, 2)
    assert any((tmp_path / "cache/compiled").iterdir())
    assert_same_update(tmp_path)


def fails_for_the_decoder_on_rank_1(graph, inputs, number):
    if number == 2 and ds_train.distributed.rank() == 1:
        raise OSError("no compiler here")

    def in_the_first_step_only(*arguments):
        calls.append(arguments)
        assert len(calls) <= 4, "two blocks, each run twice"
        return graph(*arguments)

    calls = []
    return in_the_first_step_only


@pytest.mark.matrix
def test_when_one_rank_fails_to_compile_all_go_on_uncompiled(tmp_path, corpus):
    def arguments_for(label):
        blocks = ("++encoder_conf.num_blocks=2", "++decoder_conf.num_blocks=2")
        options = (*ONCE, *blocks, "++train_conf.activation_checkpointing=true")
        return recipe(corpus, tmp_path / label, *options, name="transformer")

    cli(*arguments_for("plain"), ranks=2).ok()
    backend = fails_for_the_decoder_on_rank_1
    finished = run(compiling_with, backend, command_line, *arguments_for("compiled"), COMPILE, ranks=2).ok()
    assert finished.output.count("compiling failed on rank 1, so the run goes on uncompiled") == 1
    assert "no compiler here" in finished.output
    assert_close(tmp_path / "compiled/model.pt", tmp_path / "plain/model.pt", 1e-6)


@pytest.mark.matrix
def test_stage_3_refuses_to_compile(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path, COMPILE, "--deepspeed_config=zero3")).refused("train_conf.compile", "Use stage 2")
