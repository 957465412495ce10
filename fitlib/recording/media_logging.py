"""The calls that log more than numbers, the same on one logger and on all of a Fitter's."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from fitlib.process.arguments import check_count
from fitlib.recording import conversion
from fitlib.recording.names import encodable, file_name
from fitlib.recording.records import Artifact, Audio, Image, Media, Record, Scalars, Text, Video
from fitlib_strategies.advice import require
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.ranks import process_rank
from fitlib_strategies.secrets import scrub

_MOST_BINS = 512


class MediaLogging(ABC):
    """The calls that log media and files. Every logger has them, and so has a Fitter's list.

    Call them on every rank or on one, since only rank 0 logs. They take arrays, and tensors of any
    device and dtype. The data is copied before a call returns, which waits for its device.
    """

    #: Tells the step while a call of the Fitter is running.
    current_step: Callable[[], int] | None = None
    _last_step = 0

    @abstractmethod
    def record(self, record: Record) -> None:
        """Keep a `record` of what one of the `log_` calls was given. Called on rank 0."""

    @property
    def is_recording(self) -> bool:
        """Whether anything that is logged here is kept."""
        return process_rank() == 0

    @property
    def step(self) -> int:
        """The number of the running window, or between windows that of the last."""
        return self._last_step if self.current_step is None else self.current_step()

    def stop_following(self) -> None:
        """Stay at the step where the Fitter's call has ended."""
        self._last_step, self.current_step = self.step, None

    def log_image(
        self,
        key: str,
        images: Any,
        step: int | None = None,
        *,
        value_range: tuple[float, float] | None = None,
        columns: int | None = None,
    ) -> None:
        """Log an image, or several as one grid.

        Args:
            key: The name to log it under.
            images: A Pillow image, or the shape `(H, W)`, `(C, H, W)` or `(H, W, C)` with 1, 3 or 4
                channels, or a batch or a list of those. Where a shape could be read both ways, a
                tensor has its channels first and an array last.
            step: The default is the step of `self.log`.
            value_range: The values of black and white. The default is 0 to 1 for floats, and 0 to
                255 for integers. The rest is clipped, and NaN is black.
            columns: The number of images in a row of the grid, which by default is square.
        """
        check_count("columns", 1 if columns is None else columns, 1)
        if self._wants(key, step):
            self._add(Image(key, conversion.as_pixels(key, images, value_range, columns)), step)

    def log_figure(
        self, key: str, figure: Any, step: int | None = None, *, close: bool = True
    ) -> None:
        """Log a matplotlib figure as an image.

        Args:
            key: The name to log it under.
            figure: The figure, which is drawn before the call returns.
            step: The default is the step of `self.log`.
            close: Close the figure afterwards, on every rank.
        """
        if self._wants(key, step):
            self._add(Image(key, conversion.render(key, figure)), step)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            pyplot.close(getattr(figure, "figure", figure))

    def log_audio(self, key: str, audio: Any, step: int | None = None, *, sample_rate: int) -> None:
        """Log a sound.

        Args:
            key: The name to log it under.
            audio: Floats from -1 to 1 or PCM integers, in the shape `(frames,)`, `(channels,
                frames)` or `(frames, channels)`. A batch `(clips, channels, frames)` is logged as
                `key/0`, `key/1` and so on.
            step: The default is the step of `self.log`.
            sample_rate: The number of frames in a second.
        """
        check_count("sample_rate", sample_rate, 1)
        if self._wants(key, step):
            clips = conversion.as_clips(key, audio)
            for number, clip in enumerate(clips):
                name = key if len(clips) == 1 else f"{key}/{number}"
                self._add(Audio(name, clip, int(sample_rate)), step)

    def log_video(
        self,
        key: str,
        videos: Any,
        step: int | None = None,
        *,
        fps: float = 10,
        value_range: tuple[float, float] | None = None,
        columns: int | None = None,
    ) -> None:
        """Log a video as a GIF, which has 256 colours in a frame. It needs the `video` extra.

        Args:
            key: The name to log it under.
            videos: The shape `(T, C, H, W)` or `(T, H, W, C)`, or a list of frames. A batch or a
                list of videos plays in one grid.
            step: The default is the step of `self.log`.
            fps: The number of frames in a second. Above 50, frames are left out.
            value_range: The values of black and white, as for `log_image`.
            columns: The number of videos in a row of the grid, which by default is square.
        """
        check_count("columns", 1 if columns is None else columns, 1)
        if not 0.01 <= fps < math.inf:
            raise ValueError(f"fps={fps} must be a number of frames a second, 0.01 or more.")
        if self._wants(key, step):
            require("PIL", "video")
            frames = conversion.as_frames(key, videos, value_range, columns)
            self._add(Video(key, frames, float(fps)), step)

    def log_table(
        self,
        key: str,
        columns: Any = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log a table. A cell that is no number becomes text.

        Args:
            key: The name to log it under.
            columns: The names of the columns. A table that has names of its own may stand here
                alone.
            data: A list of rows.
            dataframe: A data frame, a dict of columns or a list of dicts, in the place of `data`.
            step: The default is the step of `self.log`.
        """
        if data is not None and dataframe is not None:
            raise ValueError(f'log_table got both data and dataframe for "{key}". Give one.')
        table = dataframe if data is None else data
        if table is None or hasattr(columns, "items"):
            if table is not None:
                raise TypeError(f'log_table got two tables for "{key}". Give a step as step=...')
            table, columns = columns, None
        if self._wants(key, step):
            self._add(conversion.as_table(key, table, columns), step)

    def log_text(self, key: str, text: str, step: int | None = None) -> None:
        """Log a text.

        Args:
            key: The name to log it under.
            text: It is written as you give it, with any credentials that it has.
            step: The default is the step of `self.log`.
        """
        if not isinstance(text, str):
            raise TypeError(f'log_text got a {type(text).__name__} for "{key}", but needs a str.')
        if self._wants(key, step):
            self._add(Text(key, encodable(text)), step)

    def log_histogram(
        self, key: str, values: Any, step: int | None = None, *, bins: int = 64
    ) -> None:
        """Log how values are spread.

        Args:
            key: The name to log it under.
            values: Numbers in any shape. NaNs and infinities are left out, and their count is
                logged as the scalar `key/nonfinite`.
            step: The default is the step of `self.log`.
            bins: The number of bins, 512 at most.
        """
        check_count("bins", bins, 1)
        if bins > _MOST_BINS:
            raise ValueError(f"bins={bins} is more than {_MOST_BINS}, the most that trackers show.")
        if self._wants(key, step):
            histogram, left_out = conversion.as_histogram(key, values, bins)
            if histogram is not None:
                self._add(histogram, step)
            if left_out:
                self._add(Scalars({f"{encodable(key)}/nonfinite": left_out}), step)

    def log_artifact(self, path: Location, name: str | None = None) -> None:
        """Log a file or a folder.

        Args:
            path: A path or URL. A local one is copied before the call returns.
            name: The name that it is to have. The default is the last part of its path.
        """
        source = storage.absolute(path)
        name = os.path.basename(source) if name is None else name
        if self._wants(name, None):
            if not storage.exists(source):
                raise FileNotFoundError(f"log_artifact found nothing at {scrub(source)}.")
            name = file_name(encodable(name))
            self._add(Artifact(name, {name: source}), None)

    def _wants(self, key: str, step: int | None) -> bool:
        if not isinstance(key, str):
            raise TypeError(f"The name comes first and is a str, but got a {type(key).__name__}.")
        check_count("step", 0 if step is None else step, 0)
        return self.is_recording

    def _add(self, record: Record, step: int | None) -> None:
        record.step = self.step if step is None else int(step)
        if isinstance(record, Media):
            record.name = encodable(record.name)
            latest = vars(self).setdefault("_latest_media", {})  # a subclass may skip `__init__`
            last_step, repeat = latest.get(key := (record.name, record.extension), (None, 0))
            record.repeat = repeat + 1 if last_step == record.step else 0
            latest[key] = record.step, record.repeat
        self.record(record)
