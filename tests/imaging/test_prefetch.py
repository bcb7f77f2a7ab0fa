"""Loading on worker threads."""

from functools import partial

from caffe_lite.imaging.prefetch import PREFETCH_DEPTH, KeyedPrefetcher, map_in_threads, prefetch


def test_prefetch_consumes_a_bounded_number_of_items():
    items = iter(range(100))
    assert next(prefetch(items, str)).result() == "0"
    assert next(items) == PREFETCH_DEPTH


def test_map_in_threads_preserves_order_across_chunks():
    assert list(map_in_threads(str, range(200))) == list(map(str, range(200)))


def test_keyed_prefetcher_reuses_predicted_items_and_discards_others():
    started_keys = []

    def make_task(key):
        started_keys.append(key)
        return partial(str, key)

    prefetcher = KeyedPrefetcher(make_task)
    assert prefetcher.fetch(0, upcoming=[1, 2]) == "0"
    assert prefetcher.fetch(1, upcoming=[7]) == "1"
    assert prefetcher.fetch(2, upcoming=[]) == "2"
    assert started_keys == [0, 1, 2, 7, 2]
