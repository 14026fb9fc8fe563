import gc
import logging
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch
from data_helpers import CPU, assert_same_images, images_of, photo, picture, save, unpack
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.data import convert, decoding, hold, holding, open_dataset, parallel
from onward.errors import UserError


@pytest.fixture(scope="module")
def mixed_folder(tmp_path_factory):
    """Images of many sizes, which shards store partly raw and partly as JPEG."""
    root = tmp_path_factory.mktemp("mixed")
    for n in range(26):
        save(root / ("train" if n < 24 else "val") / str(n % 2) / f"{n}.png", photo(n, 20 + 11 * n, 300 - 7 * n))
    return root


@pytest.fixture(scope="module", params=["folder", "shards"])
def split(request, mixed_folder, tmp_path_factory):
    if request.param == "folder":
        return open_dataset(mixed_folder).train
    return convert(mixed_folder, tmp_path_factory.mktemp("shards")).train


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 24), steps=st.integers(0, 9), batch=st.integers(1, 7))
def test_streamed_and_resident_batches_are_the_same(split, seed, count, steps, batch):
    rng = np.random.default_rng(seed)
    samples, rows = rng.permutation(24)[:count], rng.integers(0, count, (steps, batch))
    everything = images_of(split)
    for budget in (None, 0):
        with hold(split, samples, CPU, budget) as images:
            assert images.sizes.tolist() == [list(everything[sample].shape[:2]) for sample in samples]
            found = [image for pair in images.batches(rows) for image in unpack(*pair)]
        assert_same_images(found, [everything[sample] for sample in samples[rows].ravel()])


def test_a_pool_filled_in_pieces_is_the_same(split, monkeypatch):
    whole = images_of(split)
    monkeypatch.setattr(holding, "UPLOAD_BYTES", 100_000)
    assert_same_images(images_of(split), whole)


def test_the_choice_follows_the_budget_and_is_logged(split, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "onward")
    needed = sum(image.size for image in images_of(split))
    monkeypatch.setattr(holding, "free_bytes", lambda device: needed)
    for budget, word in ((needed, "Keeping"), (needed - 1, "Streaming"), (None, "Streaming")):
        with hold(split, np.arange(24), CPU, budget) as images:
            pool, _ = next(images.batches(np.array([[3, 4]])))
        assert caplog.messages[-1].startswith(word)
        assert len(pool.offsets) == (24 if word == "Keeping" else 2)


def test_no_samples_and_wrong_rows(split):
    with hold(split, np.array([], int), CPU) as images:
        assert list(images.batches(np.empty((0, 4), int))) == []
    with hold(split, np.arange(3), CPU) as images, pytest.raises(IndexError):
        images.batches(np.array([[0, 3]]))


def test_a_small_split_is_decoded_once_and_a_large_one_is_not_kept(folder, monkeypatch):
    small, large = open_dataset(folder).train, open_dataset(folder).train
    before = images_of(small)
    monkeypatch.setattr(decoding, "KEPT_BYTES", 0)
    assert_same_images(images_of(large), before)
    save(folder / "train/bee/0.png", picture(0, (40, 40)))
    assert_same_images(images_of(small), before)
    with pytest.raises(UserError, match=r"train/bee/0\.png changed"):
        images_of(large)


def test_an_error_in_a_decoding_thread_reaches_the_user(folder, monkeypatch):
    monkeypatch.setattr(decoding, "KEPT_BYTES", 0)
    with hold(open_dataset(folder).train, np.arange(12), CPU, 0) as images:
        (folder / "train/cat/3.png").unlink()
        with pytest.raises(UserError, match=r"train/cat/3\.png"):
            list(images.batches(np.arange(12).reshape(6, 2)))


def test_a_jpeg_that_breaks_while_streaming_reaches_the_user(mixed_folder, tmp_path):
    split = convert(mixed_folder, tmp_path / "shards").train
    with hold(split, np.arange(24), CPU, 0) as images:
        with (tmp_path / "shards/train.beton").open("r+b") as file:
            file.seek(int(split.shard.column("offset")[split.shard.column("jpeg")][0]))
            file.write(bytes(100))
        with pytest.raises(UserError, match=r"train/0/\d+\.png cannot be decoded"):
            list(images.batches(np.arange(24).reshape(6, 4)))


def test_fifty_tasks_leak_no_threads_files_or_memory(split):
    rows = np.arange(24 * 8).reshape(8, 24) % 24
    process, kept, buffers = psutil.Process(), [], []

    def usage_after(tasks):
        for task in range(tasks):
            with hold(split, np.arange(24), CPU, 0 if task % 2 else None) as images:
                list(images.batches(rows))
                abandoned = images.batches(rows)
                buffers.append(weakref.ref(next(abandoned)[0].pixels))
                kept.append(images)
                if task % 2:
                    kept.append(abandoned)
        del abandoned
        gc.collect()
        return process.num_fds(), process.memory_info().rss

    threads = threading.active_count()
    files, memory = usage_after(6)
    later_files, later_memory = usage_after(50)
    assert threading.active_count() <= threads + parallel.cores()
    assert later_files <= files
    assert later_memory - memory < 30e6  # a streamed task's buffers alone take 7 MB
    assert not any(buffer() is not None for buffer in buffers)


@pytest.mark.gpu
def test_streaming_to_a_busy_gpu_gives_the_resident_batches(split):
    device, rows = torch.device("cuda"), np.random.default_rng(0).integers(0, 24, (40, 5))
    expected = images_of(split)
    for budget in (None, 0):
        with hold(split, np.arange(24), device, budget) as images:
            next(images.batches(rows))
            copies = []
            torch.cuda.set_sync_debug_mode("error")
            try:
                for pool, pool_rows in images.batches(rows):
                    torch.cuda._sleep(10_000_000)  # the host runs ahead, so a buffer reused too early shows
                    copies.append(([tensor.clone() for tensor in pool], pool_rows.clone()))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert all(tensor.is_cuda for pool, _ in copies for tensor in pool)
        found = [image for pair in copies for image in unpack(*pair)]
        assert_same_images(found, [expected[row] for row in rows.ravel()])


@pytest.mark.gpu
def test_tasks_give_their_gpu_memory_back(split, monkeypatch):
    monkeypatch.setattr(holding, "UPLOAD_BYTES", 100_000)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for task in range(10):
        with hold(split, np.arange(24), torch.device("cuda"), 0 if task % 2 else None) as images:
            assert_same_images(unpack(*next(images.batches(np.arange(24)[None]))), images_of(split))
    assert torch.cuda.memory_allocated() == before
