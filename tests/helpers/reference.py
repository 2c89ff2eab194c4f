"""Each sampler's definition, in plain NumPy over what `read` returns."""

import itertools

import numpy as np

from helpers import marked, row
from mmbuf.fields import trees


class Reference:
    def __init__(self, buffer):
        self.streams = [buffer.read(stream=stream) for stream in range(buffer.streams)]
        self.places = {
            int(row_id): (rows, at)
            for rows in self.streams
            for at, row_id in enumerate(rows["_id"])
        }

    def window(self, row_id, most, cross_episodes=False):
        """The ids from `row_id` on, to the end of its episode's drawable rows or of its stream."""
        rows, start = self.places[row_id]
        ids = []
        for at in range(start, min(start + most, len(rows["_id"]))):
            is_drawable = rows["_has_next"][at] or rows["terminated"][at]
            if not cross_episodes and (not is_drawable or (at > start and rows["_first"][at])):
                break
            ids.append(int(rows["_id"][at]))
        return ids

    def starts(self, length, pad=False, cross_episodes=False):
        return [
            row_id
            for row_id in self.places
            if len(self.window(row_id, length, cross_episodes)) >= (1 if pad else length)
        ]

    def episodes(self):
        complete = []
        for rows in self.streams:
            edges = np.flatnonzero(rows["_first"]).tolist()
            if edges and (
                rows["terminated"][-1] or rows["truncated"][-1] or not rows["_has_next"][-1]
            ):
                edges.append(len(rows["_id"]))
            complete += [rows["_id"][a:b].tolist() for a, b in itertools.pairwise(edges)]
        return complete

    def transition(self, row_id, n_step=None, gamma=None):
        result = row(marked(self.places[row_id][0]), self.places[row_id][1])
        if n_step is None:
            return result
        spanned = [self.transition(each) for each in self.window(row_id, n_step) or [row_id]]
        for name in result:
            if name.startswith("next_") or name in ("terminated", "truncated"):
                result[name] = spanned[-1][name]
        rewards = [gamma**k * each["reward"].astype(np.float64) for k, each in enumerate(spanned)]
        result["reward"] = np.asarray(sum(rewards)).astype(result["reward"].dtype)
        return {**result, "_discount": np.asarray(gamma ** len(spanned), np.float32)}

    def check(self, batch, windows, n_step=None, gamma=None):
        """`batch`, of shape (n, length), holds the rows of `windows` and then padding."""
        for index, window in enumerate(windows):
            padding = batch["_id"].shape[1] - len(window)
            assert batch["_id"][index].tolist() == window + [-1] * padding
            if "_mask" in batch:
                assert batch["_mask"][index].tolist() == [True] * len(window) + [False] * padding
            rows = [dict(trees.walk(self.transition(each, n_step, gamma))) for each in window]
            for keys, array in trees.walk(batch):
                if keys[0] not in ("_id", "_mask", "_weight"):
                    expected = b"".join(each[keys].tobytes() for each in rows)
                    assert array[index].tobytes() == expected.ljust(array[index].nbytes, b"\0"), (
                        keys
                    )
