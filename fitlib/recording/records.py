"""The kinds of things that are logged. Each owns its data, so that a thread can write it later."""

import contextlib
import io
import math
import os
import shutil
import struct
import tempfile
import time
import wave
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fitlib.recording.cells import as_cell, as_lines
from fitlib.recording.names import file_name
from fitlib_strategies.io import storage
from fitlib_strategies.secrets import HIDDEN


@dataclass(kw_only=True, eq=False)
class Record:
    """Anything that is logged.

    Args:
        step: The step that it belongs to.
        time: When it was logged, in seconds since 1970.
    """

    step: int = 0
    time: float = field(default_factory=time.time)


@dataclass(eq=False)
class Scalars(Record):
    """A row of values at one `step` and `time`.

    Args:
        values: A number for each name, or a text for a tracker that `takes_text`.
    """

    values: dict[str, Any]


@dataclass(eq=False)
class Hyperparameters(Record):
    #: All that have been logged so far, as nested dicts and lists of plain values.
    values: dict[str, Any]


@dataclass(eq=False)
class Rewind(Record):
    """The run has gone back to the checkpoint that held this state of the logger."""

    state: dict[str, Any]


@dataclass(eq=False)
class Media(Record):
    """What a tracker may have a view for, and what can always be kept as a file.

    Args:
        name: The key that it was logged under.
        repeat: How many of its kind and name were logged at the same step before it.
    """

    name: str
    repeat: int = field(default=0, kw_only=True)
    extension: ClassVar[str]

    @property
    def path(self) -> str:
        """Where the file belongs in a run's folder."""
        repeat = f"_{self.repeat}" if self.repeat else ""
        return f"media/{file_name(self.name)}/{self.step:08d}{repeat}.{self.extension}"

    def encode(self) -> bytes:
        """Return the contents of a file of the kind that `extension` names."""
        raise NotImplementedError

    @contextlib.contextmanager
    def as_file(self) -> Iterator[str]:
        """Give the path of a temporary file with those contents."""
        with tempfile.TemporaryDirectory(prefix="fitlib-") as folder:
            with open(path := os.path.join(folder, os.path.basename(self.path)), "wb") as file:
                file.write(self.encode())
            yield path


@dataclass(eq=False)
class Image(Media):
    """A picture, which encodes as PNG.

    Args:
        name: The key that it was logged under.
        pixels: Bytes in the shape `(H, W, C)`, with 1, 3 or 4 channels.
    """

    pixels: NDArray[np.uint8]
    extension = "png"

    def encode(self) -> bytes:
        height, width, channels = self.pixels.shape
        rows = np.pad(self.pixels.reshape(height, -1), ((0, 0), (1, 0)))  # 0 stands for no filter
        header = struct.pack(">IIBBxxx", width, height, 8, {1: 0, 3: 2, 4: 6}[channels])
        chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
        return b"\x89PNG\r\n\x1a\n" + b"".join(
            struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            for chunk in chunks
        )


@dataclass(eq=False)
class Video(Media):
    """A video, which encodes as GIF.

    Args:
        name: The key that it was logged under.
        frames: Bytes in the shape `(T, H, W, C)`, with 1, 3 or 4 channels.
        fps: The number of frames in a second.
    """

    frames: NDArray[np.uint8]
    fps: float
    extension = "gif"

    def encode(self) -> bytes:
        """A GIF counts hundredths of a second, and browsers slow a frame of fewer than two."""
        from PIL.Image import fromarray

        stride = math.ceil(self.fps / 50)
        frames = self.frames[::stride]
        frames = frames[..., 0] if frames.shape[3] == 1 else frames[..., :3]
        ends = np.floor(np.arange(len(frames) + 1) * (100 * stride / self.fps) + 0.5)
        first, *rest = map(fromarray, frames)
        file, durations = io.BytesIO(), (10 * np.diff(ends)).tolist()
        options = {"duration": durations if rest else durations[0], "loop": 0}
        first.save(file, "GIF", save_all=True, append_images=rest, **options)
        return file.getvalue()


@dataclass(eq=False)
class Audio(Media):
    """A sound, which encodes as WAV.

    Args:
        name: The key that it was logged under.
        samples: 16-bit integers in the shape `(frames, channels)`.
        sample_rate: The number of frames in a second.
    """

    samples: NDArray[np.int16]
    sample_rate: int
    extension = "wav"

    def encode(self) -> bytes:
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((self.samples.shape[1], 2, self.sample_rate, 0, "NONE", ""))
            sound.writeframes(self.samples.tobytes())
        return file.getvalue()


@dataclass(eq=False)
class Text(Media):
    """A text, which encodes as UTF-8.

    Args:
        name: The key that it was logged under.
        text: The text.
    """

    text: str
    extension = "txt"

    def encode(self) -> bytes:
        return self.text.encode()


@dataclass(eq=False)
class Table(Media):
    """A table, which encodes as CSV.

    Args:
        name: The key that it was logged under.
        columns: The names of the columns.
        rows: Each has a number, a text or None for every column.
    """

    columns: list[str]
    rows: list[list[Any]]
    extension = "csv"

    def encode(self) -> bytes:
        return as_lines(map(as_cell, row) for row in [self.columns, *self.rows])


@dataclass(eq=False)
class Histogram(Media):
    """Counts of values, which encode as CSV.

    Args:
        name: The key that it was logged under.
        counts: The number of values in each bin.
        edges: The ends of the bins. They are evenly spaced, and one more than the counts.
        total: The sum of the values.
        squares: The sum of their squares.
    """

    counts: list[int]
    edges: list[float]
    total: float
    squares: float
    extension = "csv"

    def encode(self) -> bytes:
        bins = zip(self.edges, self.edges[1:], self.counts, strict=False)
        return "".join(["from,to,count\n", *(f"{a},{b},{n}\n" for a, b, n in bins)]).encode()


@dataclass(eq=False)
class Artifact(Record):
    """A file, a folder, or a checkpoint with its shards.

    Args:
        name: The name that it was logged under.
        sources: The place of each file or folder, by the name that it is to have in the tracker.
        staged: A folder of this record's own that holds copies under those names, once it has one.
        aliases: For a checkpoint, what it is to the run: `"best"`, `"last"` or nothing. It is None
            for any other artifact.
    """

    name: str
    sources: dict[str, str]
    staged: str | None = None
    aliases: list[str] | None = None

    def stage(self, parent: str | None) -> str:
        """Copy the sources into a new folder below `parent`, where training cannot change them."""
        if parent is not None:
            os.makedirs(parent, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=".staged-", dir=parent)
        try:
            for name, source in self._each_source():
                os.makedirs(os.path.dirname(target := os.path.join(folder, name)), exist_ok=True)
                if self.aliases is not None:  # a checkpoint is replaced, never changed in place
                    with contextlib.suppress(OSError):
                        os.link(source, target)
                        continue
                with storage.reading(source) as old, open(target, "wb") as new:
                    shutil.copyfileobj(old, new)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    @contextlib.contextmanager
    def files(self) -> Iterator[dict[str, str]]:
        """Give a local path for each file's name."""
        folder = self.staged or self.stage(None)
        try:
            os.stat(folder)
            yield dict(sorted(_files_in(folder, "")))
        finally:
            if folder != self.staged:
                shutil.rmtree(folder, ignore_errors=True)

    def _each_source(self) -> Iterator[tuple[str, str]]:
        for name, source in self.sources.items():
            if HIDDEN in source and not storage.is_local(source):
                raise ValueError(f"The credentials for {source} were not kept. Log it again.")
            found, path = storage.filesystem(source)
            yield from _files_in(source, f"{name}/") if found.isdir(path) else [(name, source)]


def _files_in(folder: str, prefix: str) -> list[tuple[str, str]]:
    paths = storage.files_below(folder, depth=100)
    return [(prefix + path[len(folder) + 1 :].replace(os.sep, "/"), path) for path in paths]
