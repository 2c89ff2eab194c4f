"""The frames that MP4 files show at given times."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import FormatError
from ...fields import images, variable
from ...fields.values import Array
from .columns import Column, Objects
from .hdf5_reader import ChunkReader, Pieces
from .images import require_codecs
from .listing import library

_SEEK_SECONDS = 2  # A frame that is nearer is reached sooner by decoding those before it.


class Clip(NamedTuple):
    """Some rows, and the file in which their time starts at `start` seconds."""

    rows: int
    path: Path
    start: float


class VideoFrames(Column):
    """RGB frames; or with `is_depth`, the 12-bit codes of a depth map.

    A row's frame is the one within `tolerance` seconds of its value in `times`.
    """

    def __init__(
        self, name: str, clips: list[Clip], times: Column, tolerance: float, is_depth: bool
    ) -> None:
        with _opened(clips[0].path) as stream:
            shape = (times.rows, stream.height, stream.width, 1 if is_depth else 3)
        super().__init__(name, shape, np.dtype(np.uint16 if is_depth else np.uint8))
        self.inputs, self._clips, self._tolerance = [times], clips, tolerance
        self._format = "gray12le" if is_depth else "rgb24"

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        path, first = None, 0
        with ExitStack() as open_file:
            for clip in self._clips:
                low, high = max(start, first), min(stop, first + clip.rows)
                first += clip.rows
                if low >= high:
                    continue
                if clip.path != path:
                    open_file.close()
                    path = clip.path
                    player = _Player(open_file.enter_context(_opened(path)), self._tolerance)
                for times in self.inputs[0].pieces(reader, low, high):
                    for time in times.tolist():
                        yield self._checked(player.at(clip.start + time, self._format), clip, time)

    def _checked(self, frame: Array | None, clip: Clip, time: float) -> Array:
        if frame is None:
            raise FormatError(f"{clip.path} has no frame at {clip.start + time:.4f} s")
        if frame.shape[:2] != self.shape[1:3]:
            raise FormatError(f"{clip.path} has frames that are not of shape {self.shape[1:]}")
        return frame.reshape(1, *self.shape[1:])


class JpegFrames(Column):
    """A video's frames, each encoded on its own, so that any row can be read at once."""

    def __init__(self, frames: VideoFrames) -> None:
        require_codecs(frames.name)
        objects = Objects(frames.field, frames.row_bytes, "jpeg")
        super().__init__(frames.name, (frames.rows,), objects.dtype)
        self.inputs = [frames]

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for [frame] in self.inputs[0].pieces(reader, start, stop):
            yield variable.column([images.encode("jpeg", frame)])


class _Player:
    """Decodes forward, and seeks only for a jump."""

    def __init__(self, stream: Any, tolerance: float) -> None:
        self._stream, self._tolerance = stream, tolerance
        self._frame: Any = None
        self._frames: Iterator[Any] = iter(())
        # Each frame would otherwise set up a converter of its own.
        self._converter = library("av.video.reformatter", "video", "video").VideoReformatter()

    def at(self, time: float, format: str) -> Array | None:
        stream, earliest, latest = self._stream, time - self._tolerance, time + self._tolerance
        if self._frame is None or not time - _SEEK_SECONDS < self._frame.time <= latest:
            # The key frame that is stored before a frame may be shown after it, so aim earlier.
            stream.container.seek(int(max(0, earliest - 1) / stream.time_base), stream=stream)
            self._frames = stream.container.decode(stream)
            self._frame = next(self._frames, None)
        while self._frame is not None and self._frame.time < earliest:
            self._frame = next(self._frames, None)
        if self._frame is None or self._frame.time > latest:
            return None
        frame: Array = self._converter.reformat(self._frame, format=format).to_ndarray()
        return frame


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """FFmpeg is told the format, since it would follow a playlist to other files and hosts."""
    av = library("av", "video", path)
    try:
        with path.open("rb") as file, av.open(file, format="mp4") as container:
            if not container.streams.video:
                raise FormatError(f"{path} holds no video")
            stream = container.streams.video[0]
            stream.thread_count = 1  # Each thread would hold frames of its own.
            yield stream
    except av.FFmpegError as error:
        raise FormatError(f"{path} cannot be decoded: {error.strerror}") from error
