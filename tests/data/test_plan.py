from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ds_train.config.settings import DataSettings
from ds_train.data.corpus import Corpus
from ds_train.data.plan import STOCK_SAMPLERS, StockPlanner
from ds_train.data.torch_dataset import TorchDataset


class Clips(list):
    lengths = property(list)


def clips(lengths):
    return TorchDataset("clips", Clips(lengths), dict)


def epoch(planner, corpus, number=0):
    plans = [planner.plan_training(corpus, number, data_slice) for data_slice in range(corpus.slices)]
    return [plan[position].tolist() for plan in plans for position in range(len(plan))]


@given(
    lengths=st.lists(st.integers(1, 2000), min_size=1, max_size=80),
    settings=st.builds(
        DataSettings,
        batch_sampler=st.sampled_from(STOCK_SAMPLERS[:2]),
        batch_type=st.sampled_from(["example", "token", "length"]),
        batch_size=st.integers(1, 4000),
        sort_size=st.sampled_from([-1, 7, 1024]),
        shuffle=st.booleans(),
    ),
    slices=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_each_utterance_comes_once_in_batches_that_keep_the_budget(lengths, settings, slices, seed):
    corpus = Corpus([clips(lengths)], slices=slices)
    batches = epoch(StockPlanner(settings, seed), corpus)
    assert sorted(utterance for batch in batches for utterance in batch) == list(range(len(lengths)))
    for batch in batches:
        cost = len(batch) * (1 if settings.batch_type == "example" else max(lengths[utterance] for utterance in batch))
        assert cost <= settings.batch_size or len(batch) == 1, "a clip over the budget has a batch of its own"
    assert all(batches)
    assert batches == epoch(StockPlanner(settings, seed), corpus)


def test_the_order_depends_on_the_seed_and_the_epoch():
    corpus, settings = Corpus([clips(range(1, 50))]), DataSettings(batch_size=4)
    orders = [epoch(StockPlanner(settings, seed), corpus, number) for seed in (0, 1) for number in (0, 1)]
    assert len(set(map(str, orders))) == 4


def test_a_sorted_batch_is_capped():
    settings = DataSettings(batch_type="token", batch_size=10_000, sort_size=1024)
    assert list(map(len, epoch(StockPlanner(settings, 0), Corpus([clips([1] * 450)])))) == [200, 200, 50]


def test_a_list_of_manifests_is_sliced_between_its_files():
    part = clips([5] * 10)
    part.boundaries = [0, 1, 2, 4, 7, 10]
    corpus = Corpus([part], slices=3)
    assert [corpus.slice_ids(0, 0, number).tolist() for number in range(3)] == [[0, 1], [2, 3, 4, 5, 6], [7, 8, 9]]


def test_repeat_factors_show_one_set_thrice_and_a_fresh_tenth_of_another():
    corpus, planner = (
        Corpus([clips([5] * 4), clips([5] * 100)], repeats=[3, 0.1]),
        StockPlanner(DataSettings(batch_size=3), 0),
    )
    shown = [Counter(np.concatenate(epoch(planner, corpus, number)).tolist()) for number in range(10)]
    assert all([counts[utterance] for utterance in range(4)] == [3] * 4 and counts.total() == 22 for counts in shown)
    assert sorted(utterance for counts in shown for utterance in counts if utterance >= 4) == list(range(4, 104))
