"""Damaging pickles at random. Each must be read, or refused with a named error."""

import collections
import pickle
import pickletools
import random

import numpy as np

import mmbuf
from helpers.rollouts import Read, rollout

OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]


class Buffer:
    """With the attributes of Stable-Baselines3's."""

    def __init__(self):
        rows = rollout((9, 11), width=16)
        self.buffer_size, self.n_envs, self.pos, self.full = 10, 2, np.int64(3), True
        names = ["observations", "actions", "rewards", "next_observations", "dones", "timeouts"]
        for name, array in zip(names, rows.values(), strict=True):
            setattr(self, name, array.reshape(10, 2, -1))
        self.others = collections.OrderedDict(a={1, 2}, b=[1.5, None, (2**70, "x")], c=self)


def samples():
    flat = rollout((3, 2)) | {"infos": {"x": np.asfortranarray(np.ones((5, 2)))}}
    rows = rollout((3, 2))
    steps = collections.deque(zip(*rows.values(), strict=True))
    contents = Buffer(), flat, steps, [rows, rollout((4,))]
    return [pickle.dumps(each, protocol) for each in contents for protocol in (3, 4, 5)]


def damaged(data, source):
    data = bytearray(data)
    for _ in range(source.choice([1, 1, 2, 5])):
        at, size = source.randrange(2, len(data)), source.choice([1, 1, 2, 8, 40])
        origin = source.randrange(len(data))
        data[at : at + source.choice([0, size])] = source.choice(
            [b"", source.randbytes(size), source.choice(OPCODES), data[origin : origin + size]]
        )
        data += b".."
    return data


def fuzz(path, originals, rounds, seed):
    """How many were read, and how many refused."""
    source, outcomes = random.Random(seed), collections.Counter()
    for _ in range(rounds):
        path.write_bytes(damaged(source.choice(originals), source))
        try:
            Read(path)
            outcomes["read"] += 1
        except mmbuf.Error:
            outcomes["refused"] += 1
    return outcomes
