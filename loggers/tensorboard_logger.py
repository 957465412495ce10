"""TensorBoard, through tensorboardX."""

import re
import time
from collections.abc import Mapping
from typing import Any

from fitlib.loggers.tracker import Tracker
from fitlib.recording.parameters import flat, plain
from fitlib.recording.records import Audio, Histogram, Image, Media, Scalars, Table, Video
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location


class TensorBoardLogger(Tracker):
    """Writes event files into `save_dir/name/version_N`. It needs the `tensorboard` extra.

    `self.experiment` is a `tensorboardX.SummaryWriter` into the same files. A resumed run moves the
    events from after its checkpoint to `events.superseded-N`, which TensorBoard does not read. A
    running TensorBoard shows changed hyperparameters only after a restart.

    Values are 32-bit floats. All media have views, with tables on the text page. Artifacts go to
    `artifacts/` in the run's folder.

    Args:
        save_dir: The path or fsspec URL below which the run's folder goes.
        name: The folder that holds the experiment's runs. `None` leaves that level out.
        version: The run's number, or a text that is its folder's whole name. An existing folder is
            continued. The default is the next free number.
        log_graph: Only `False` is supported, since no graph is traced.
        default_hp_metric: With either value, the HParams page shows every scalar as a metric.
        prefix: A text to put before each logged name, with a `-` after it.
        log_model: Which checkpoints to upload. `True` uploads those that are kept when training
            ends, and `"all"` each ranked one as it is written. Both add the final `last.ckpt`.
    """

    needs = ("tensorboardX", "tensorboard")
    in_folder = True

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        *,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        log_model: bool | str = False,
    ) -> None:
        if log_graph:
            raise ValueError("log_graph=True is not supported: no graph is traced. Leave it out.")
        super().__init__(save_dir, name, version, prefix, log_model)
        self.interval = self.interval if storage.is_local(self.save_dir) else 30.0

    def log_hyperparams(self, params: Any, metrics: Mapping[str, Any] | None = None) -> None:
        """Log `params`. The HParams page shows every scalar, so `metrics` are logged as usual."""
        super().log_hyperparams(params)
        if metrics:
            self.log_metrics(metrics)

    def open(self, run_id: str | None) -> None:
        from fitlib.loggers.event_files import EventFiles, NativeWriter

        if self.native is None or self.native.logdir != self.log_dir:
            self.native = NativeWriter(EventFiles(self.log_dir))
        self.native.files.begin()

    def write_scalars(self, rows: list[Scalars]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        events = [Event(wall_time=row.time, step=row.step) for row in rows]
        for event, row in zip(events, rows, strict=True):
            for name, value in row.values.items():
                event.summary.value.add(tag=name, simple_value=value)
        self.native.files.write(events)

    def write_hyperparams(self, params: dict[str, Any]) -> None:
        from tensorboardX.summary import hparams

        params = plain(self._folder.read_yaml("hparams.yaml"))  # with those of earlier starts
        values = {name: "None" if value is None else value for name, value in flat(params).items()}
        # Without the first of the three summaries, the page shows every scalar as a metric.
        self.native.files.replace("hparams", hparams(values, {})[1])

    def write_media(self, media: Media) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.summary import histogram_raw, text

        summary = Summary()
        if isinstance(media, (Image, Video)):
            image = summary.value.add(tag=media.name).image
            pixels = media.pixels if isinstance(media, Image) else media.frames[0]
            image.height, image.width, image.colorspace = pixels.shape
            image.encoded_image_string = media.encode()
        elif isinstance(media, Audio):
            audio = summary.value.add(tag=media.name).audio
            audio.length_frames, audio.num_channels = media.samples.shape
            audio.sample_rate, audio.content_type = media.sample_rate, "audio/wav"
            audio.encoded_audio_string = media.encode()
        elif isinstance(media, Histogram):
            sums = (sum(media.counts), media.total, media.squares)
            summary = histogram_raw(
                media.name, media.edges[0], media.edges[-1], *sums, media.edges[1:], media.counts
            )
        elif isinstance(media, Table):  # the text page draws a tensor of two axes as a table
            summary = text(media.name, "")
            tensor = summary.value[0].tensor
            tensor.tensor_shape.dim[0].size = len(media.rows) + 1
            tensor.tensor_shape.dim.add(size=len(media.columns))
            cells = [f"**{_literal(name)}**" for name in media.columns]
            cells += (_literal(cell) for row in media.rows for cell in row)
            tensor.string_val[:] = map(str.encode, cells)
        else:
            summary = text(media.name, media.encode().decode())
        self.native.files.write([Event(wall_time=media.time, step=media.step, summary=summary)])

    def rewind(self, state: dict[str, Any], until: float) -> None:
        if state["run_id"] == self._folder.id:
            self.native.files.cut(state["time"], until)

    def close(self, status: str) -> None:
        from tensorboardX.proto import api_pb2, plugin_hparams_pb2, summary_pb2

        data = plugin_hparams_pb2.HParamsPluginData()
        end = data.session_end_info
        end.status = api_pb2.STATUS_SUCCESS if status == "finished" else api_pb2.STATUS_FAILURE
        end.end_time_secs = time.time()
        summary = summary_pb2.Summary()
        plugin = summary.value.add(tag="_hparams_/session_end_info").metadata.plugin_data
        plugin.plugin_name, plugin.content = "hparams", data.SerializeToString()
        self.native.files.replace("status", summary)
        self.native.close()


def _literal(cell: Any) -> str:
    """Keep a cell from being read as Markdown or HTML."""
    text = "" if cell is None else str(cell)
    return re.sub(r"[!-/:-@\[-`{-~\n]|^\s", lambda mark: f"&#{ord(mark[0])};", text)
