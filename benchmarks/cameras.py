"""sample(64) of 480 x 640 JPEG frames, cached, against h5py with cv2.imdecode on one core"""

from pathlib import Path

import cv2
import h5py
import numpy as np

import mmbuf

from .measure import alternate, report


def frame(number: int, random: np.random.Generator) -> np.ndarray:
    """Smooth shapes and a sensor's noise."""
    coarse = random.integers(256, size=(12, 16, 3), dtype=np.uint8)
    picture = cv2.resize(coarse, (640, 480), interpolation=cv2.INTER_CUBIC)
    cv2.circle(picture, (number * 7 % 640, 240), 60, (30, 200, 90), -1)
    return cv2.add(picture, random.integers(6, size=picture.shape, dtype=np.uint8))


def run(folder: Path, scale: float) -> None:
    rows, random = max(64, int(1000 * scale)), np.random.default_rng(0)
    cv2.setNumThreads(1)
    files = [cv2.imencode(".jpg", frame(number, random))[1] for number in range(rows)]
    with (
        h5py.File(folder / "frames.h5", "w") as file,
        mmbuf.ReplayBuffer(folder / "replay", "unlimited", compress={"cam": "jpeg"}) as buffer,
    ):
        stored = file.create_dataset("cam", (rows,), h5py.vlen_dtype(np.uint8))
        for number, each in enumerate(files):
            stored[number] = each
        buffer.extend(cam=files)

        def peer() -> np.ndarray:
            batch = np.empty((64, 480, 640, 3), np.uint8)
            for row, number in enumerate(random.integers(rows, size=64)):
                batch[row] = cv2.imdecode(stored[number], cv2.IMREAD_COLOR)
            return batch

        if (buffer.take(0)["cam"] != cv2.imdecode(files[0], cv2.IMREAD_COLOR)[..., ::-1]).any():
            raise SystemExit("the two decoders disagree")
        calls = {"mmbuf": lambda: buffer.sample(64), "h5py and OpenCV": peer}
        alternate(calls, 2)
        report(alternate(calls, 21), "ms", {"h5py and OpenCV": 1.5})
        size = sum(each.nbytes for each in files)
        print(
            f"  disk: {buffer.stats()['disk_bytes'] / size:.3f}x the files, of {size // rows:,} B"
        )
