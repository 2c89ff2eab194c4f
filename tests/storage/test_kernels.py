"""Each kernel against a plain reference, and against tables that are wrong."""

import ctypes
import mmap
import os
import time
import zlib
from contextlib import closing, suppress

import h5py
import numpy as np
import pytest
import xxhash
from helpers import IS_LINUX, assert_same, plain, run_python, steps, stored_ids

import mmbuf
from mmbuf import errors
from mmbuf.archives.containers import hdf5_filters
from mmbuf.storage import system
from mmbuf.storage.budget import Budget
from mmbuf.storage.kernels.checksum import xxh64
from mmbuf.storage.kernels.jit import kernel
from mmbuf.storage.kernels.random import draw_ranks, permute
from mmbuf.storage.kernels.tables import CORRUPT, GONE, UNKNOWN_BLOCK, WAS_COLD
from mmbuf.storage.read.reader import Projection
from mmbuf.storage.store import Store

NO_SET = np.empty(0, np.int64)


@kernel
def digest(address, size):
    return xxh64(address, size)


def test_xxh64_is_the_standard_one():
    data = np.random.default_rng(0).integers(256, size=5000).astype(np.uint8)
    for size in [*range(130), 4999]:
        ours = digest(data.ctypes.data + 1, size) % 2**64
        assert ours == xxhash.xxh64_intdigest(data[1 : 1 + size].tobytes())


def below(state, bound):
    """SplitMix64 and Lemire's method, in Python's integers."""
    while True:
        state[0] = word = (state[0] + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        high, low = divmod((word ^ word >> 31) * bound, 2**64)
        if low >= 2**64 % bound:
            return high


@pytest.mark.parametrize("total", [1, 7, 10**12, 3 << 61])
def test_ranks(total):
    ranks, state = np.empty(200, np.int64), [5]
    draw_ranks(np.array([5]), total, NO_SET, ranks)
    assert ranks.tolist() == [below(state, total) for _ in ranks]


@pytest.mark.parametrize("streams", [1, 2, 5, 64])
@pytest.mark.parametrize("trim", [0, 3])
def test_draw(folder, streams, trim):
    with mmbuf.ReplayBuffer(folder, 10 * streams, streams=streams) as buffer:
        held = []
        for stream, count in enumerate(
            [25, *np.random.default_rng(0).integers(30, size=streams - 1)]
        ):
            ids = buffer.extend(action=np.arange(count), stream=stream)[-10:]
            held += stored_ids(buffer, ids[: max(0, len(ids) - trim)]).tolist()
        buffer._handle.random[0], state = 9, [9]
        ids = buffer._handle.batcher().index.draw_rows(500, True, -1, trim)[0]
    assert ids.tolist() == [held[below(state, len(held))] for _ in ids]


@pytest.mark.parametrize("total", [1, 2, 63, 64, 65, 5000])
def test_permute_is_a_permutation_in_any_pieces(total):
    whole, tail = np.empty(total, np.int64), np.empty(total - total // 2, np.int64)
    permute(77, total, 0, whole)
    permute(77, total, total // 2, tail)
    assert sorted(whole) == list(range(total))
    assert tail.tolist() == whole[total // 2 :].tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8, 12])
def test_codec(size):
    items = np.random.default_rng(size).integers(256, size=(1001, size)).astype(np.uint8)
    stored = hdf5_filters.checked(hdf5_filters.encode(items.ravel(), size))
    assert zlib.decompress(stored) == items.T.tobytes()
    assert hdf5_filters.decode(stored, items.size, True, size).tobytes() == items.tobytes()
    for wrong, length in ((stored[:-2], items.size), (stored, items.size - size)):
        with pytest.raises(ValueError, match="chunk"):
            hdf5_filters.decode(wrong, length, True, size)


@pytest.mark.parametrize("size", [1, 2, 721, 65_536, 200_001])
def test_the_checksum_of_a_chunk_is_hdf5s(tmp_path, size):
    noise = np.random.default_rng(size).integers(256, size=size, dtype="u1")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name, data in {"noise": noise, "zeros": noise * 0, "ones": noise | 255}.items():
            dataset = file.create_dataset(name, data=data, chunks=size, fletcher32=True)
            assert hdf5_filters.checked(dataset.id.read_direct_chunk((0,))[1]) == data.tobytes()


def test_no_flipped_bit_passes_where_adler_32_lets_some():
    grids = np.random.default_rng(0).integers(3, size=(200, 49), dtype="u1")
    stored, missed = hdf5_filters.encode(grids.ravel().copy(), 1), 0
    for bit in range(8 * len(stored)):
        flipped = bytearray(stored)
        flipped[bit // 8] ^= 1 << bit % 8
        with suppress(ValueError):
            missed += (
                hdf5_filters.decode(bytes(flipped[:-4]), grids.size, True, 1) != grids.ravel()
            ).any()
        with pytest.raises(ValueError, match="checksum"):
            hdf5_filters.checked(bytes(flipped))
    assert missed


@pytest.mark.parametrize("memory", ["32MB", None])
def test_gather_every_size_of_column_mapped_or_not(folder, memory):
    random, rows = np.random.default_rng(0), 4500
    sizes = [*range(1, 19), 31, 32, 33, 47, 48, 49, 63, 64, 65, 80, 81, 127, 128, 129, 600]
    added = {f"x{size}": random.integers(256, size=(rows, size), dtype=np.uint8) for size in sizes}
    frames = random.integers(256, size=(rows + 1, 333), dtype=np.uint8)
    added |= {"obs": frames[:-1], "next_obs": frames[1:]}
    with mmbuf.ReplayBuffer(folder, rows, memory=memory) as buffer:
        buffer.extend(added)
        for ids in (random.integers(rows, size=9000), np.arange(rows), np.arange(rows) // 3):
            expected = {name: array[ids] for name, array in added.items()}
            assert_same(plain(buffer.take(ids)), expected)
            assert_same(buffer.take(ids, fields="next_obs")["next_obs"], expected["next_obs"])


@pytest.mark.long
def test_cached_kernels_join_frames_of_every_size(tmp_path):
    """A kernel from the cache is other machine code than the one that was just compiled."""
    code = """
        for first in range(1, 140, 35):
            sizes, random = range(first, first + 35), np.random.default_rng(0)
            obs = {f"x{n}": random.integers(256, size=(3, 2, n), dtype="u1") for n in sizes}
            stacks = {"obs": 2, "columns": (2, -2)}
            columns = {key: x[:, np.newaxis].repeat(3, 1) for key, x in obs.items()}
            added = {"obs": obs, "columns": columns}
            with mmbuf.ReplayBuffer(f"{sys.argv[1]}/{first}", 3, frame_stack=stacks) as buffer:
                buffer.extend(added)
                assert_same(plain(buffer.read()), added)
    """
    for run in ("compiling", "cached"):
        run_python(code, tmp_path / run)


def test_gather_survives_any_id_and_any_table(closed):
    random = np.random.default_rng(0)
    with mmbuf.open(closed) as buffer:
        reader = buffer._handle.store.reader
        columns = Projection(reader.layout, range(6))
        for wrong in (-1, 5000, 1 << 47, -(1 << 63), (1 << 63) - 1):
            assert reader.attempt(np.array([3, wrong]), columns, 0)[:2] == (GONE, 1)
        table = np.load(closed / "blocks-0.npy", mmap_mode="r+")[4:]
        frames = np.load(closed / "segments/steps-0000.npy", mmap_mode="r+")
        frames[:] = random.integers(256, size=frames.shape)
        statuses = set()
        for extreme in (2, 5, 2**31 - 1) * 30:
            table[:] = random.integers(-extreme if extreme > 5 else 1, extreme, table.shape)
            statuses.add(reader.attempt(random.integers(5000, size=64), columns, 0)[0])
        assert statuses == {CORRUPT, UNKNOWN_BLOCK}  # The first, for a link far past the tail.


def cached_pages(path):
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = system.map_file(file.fileno(), size)
    pages = (ctypes.c_ubyte * -(-size // mmap.PAGESIZE))()
    ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
    system.unmap(address, size)
    return np.frombuffer(pages, np.uint8) & 1


@pytest.mark.skipif(not IS_LINUX, reason="it asks Linux what is cached")
def test_a_cold_batch_is_announced_before_it_is_read(folder):
    """The file is cut so that the first row fails. Only announcing can have fetched the rest."""
    with mmbuf.ReplayBuffer(folder, 4000) as buffer:
        buffer.extend(obs=steps(0, 4000, width=1024)["obs"])
    path = folder / "segments/frames1-0000.npy"
    store = Store(folder, Budget(None, maps=False), writable=False)
    with closing(store), path.open("r+b") as file:
        file.truncate(4096 * 3990)
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_pages(path).any():
            pytest.skip("this file system keeps files in memory")
        ids = np.array([3999, *range(2000, 3900, 19)])
        store.reader.view.workspace[WAS_COLD:] = 1
        with pytest.raises(errors.FormatError):
            store.reader.read(ids, Projection(store.layout, [0]))
    deadline = time.monotonic() + 30
    while cached_pages(path).sum() < 100 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (np.flatnonzero(cached_pages(path)) - 1).tolist() == ids[1:].tolist()
