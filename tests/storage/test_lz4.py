"""The LZ4 kernels against the reference library."""

import lz4.block
import numpy as np
import pytest

from mmbuf.storage.kernels import lz4 as ours
from mmbuf.storage.kernels.jit import kernel
from mmbuf.storage.kernels.machine import start_of
from mmbuf.storage.kernels.tables import MATCHES_BYTES, SLACK_BYTES


@kernel
def code(source, target, size, matches):
    if len(matches):
        return ours.compress(
            start_of(source), len(source), start_of(target), size, start_of(matches)
        )
    return size * ours.decompress(start_of(source), len(source), start_of(target), size)


def run(data, size, matches=0):
    """What a kernel gives. It must leave the bytes around its target alone."""
    memory = np.full(size + 400, 7, np.uint8)
    source = np.frombuffer(data, np.uint8).copy()
    count = code(source, memory[200:], size, np.empty(matches, np.uint8))
    assert (memory[:200] == 7).all()
    assert (memory[200 + size + SLACK_BYTES * (not matches) :] == 7).all()
    return memory[200 : 200 + count].tobytes()


def sample(random):
    """Noise, runs and repeats of every length, at distances up to and past the format's limit."""
    data = bytearray(random.bytes(1))
    for _ in range(random.integers(40)):
        length = int(2 ** random.uniform(0, random.choice([5, 10, 16.5])))
        distance = int(len(data) ** random.random())
        repeat = (data[-distance:] * (length // distance + 1))[:length]
        data += random.bytes(length) if random.random() < 0.4 else repeat
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_each_reads_the_other(seed):
    random = np.random.default_rng(seed)
    for data in (sample(random) for _ in range(60)):
        block = run(data, 2 * len(data) + 20, MATCHES_BYTES)
        theirs = lz4.block.compress(data, store_size=False)
        assert lz4.block.decompress(block, len(data)) == data
        assert run(theirs, len(data)) == run(block, len(data)) == data
        assert run(data, len(block) - 1, MATCHES_BYTES) == b""
        assert run(theirs, len(data) + 1) == run(theirs[:-1], len(data)) == b""


def test_a_damaged_block_stays_in_bounds():
    random, refused = np.random.default_rng(0), 0
    for data in (sample(random)[:2000] for _ in range(40)):
        for _ in range(50):
            block = bytearray(lz4.block.compress(data, store_size=False))
            block[random.integers(min(len(block), 30))] = random.choice([0, 15, 240, 255])
            refused += run(block, len(data)) == b""
    assert refused > 300
