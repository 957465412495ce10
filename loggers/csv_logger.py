"""The default logger: metrics.csv and other plain files in a folder for each run."""

from typing import Any

from fitlib.loggers.csv_table import CSVTable
from fitlib.loggers.tracker import Tracker
from fitlib.loggers.writer import Writer
from fitlib.process.arguments import check_count
from fitlib.recording.records import Record, Rewind, Scalars
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location


class CSVLogger(Tracker):
    """The default logger. It writes `metrics.csv` and other files into `save_dir/name/version_N`.

    The file is UTF-8, with a column for each name and for `step`, and is whole at any moment. A
    name or a text that starts with `=`, `+`, `-` or `@` gets a leading `'`, so that no spreadsheet
    runs it. At a URL every write uploads all of the file, so a longer one is written after more
    rows.

    A resumed run goes on in the folder that it had. Rows from after its checkpoint move to
    `metrics.superseded-N.csv`, so that `metrics.csv` stays one curve. A file that another program
    has saved in another form is kept whole as `metrics.set-aside-N.csv`.

    Media become files in `media/`, and artifacts go to `artifacts/`. While a run keeps adding
    columns, empty lines may follow the header and older rows may be shorter, until the call ends.
    pandas and `csv.DictReader` read that form too.

    Args:
        save_dir: The path or fsspec URL below which the run's folder goes.
        name: The folder that holds the experiment's runs. `None` leaves that level out.
        version: The run's number, or a text that is its folder's whole name. An existing folder is
            continued. The default is the next free number.
        prefix: A text to put before each logged name, with a `-` after it.
        flush_logs_every_n_steps: The number of rows to gather before writing. It also writes every
            30 seconds, after each epoch and before each checkpoint.
        log_model: Which checkpoints to upload. `True` uploads those that are kept when training
            ends, and `"all"` each ranked one as it is written. Both add the final `last.ckpt`.
    """

    in_folder = takes_text = True
    interval = 30.0
    most_rows = 20_000

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
        *,
        log_model: bool | str = False,
    ) -> None:
        check_count("flush_logs_every_n_steps", flush_logs_every_n_steps, 1)
        super().__init__(save_dir, name, version, prefix, log_model)
        self._flush_every = flush_logs_every_n_steps
        self._is_local = storage.is_local(self.save_dir)
        #: The rows of the table, with those that are still on their way.
        self._rows = 0

    def open(self, run_id: str | None) -> None:
        self.native = CSVTable(storage.join(self.log_dir, "metrics.csv"), self._notify)

    def write_scalars(self, rows: list[Scalars]) -> None:
        self.native.extend(row.values | {"step": row.step} for row in rows)

    def rewind(self, state: dict[str, Any], until: float) -> None:
        if state["run_id"] == self._folder.id:
            self.native.cut_to(state["rows"])

    def close(self, status: str) -> None:
        self.native.close()

    def record(self, record: Record) -> None:
        super().record(record)
        self._rows += isinstance(record, Scalars)

    def state_dict(self) -> dict[str, Any]:
        gained = 0 if self.native is None else self.native.gained
        return {"rows": self._rows + gained} | super().state_dict()

    def _start(self, rewind: Rewind | None) -> Writer:
        writer = super()._start(rewind)
        if self.native is not None and writer.outbox.trouble is None:
            self._rows = len(self.native) - self.native.gained
        elif rewind is not None:
            self._rows = rewind.state["rows"]
        return writer

    def _is_due(self, waiting: int) -> bool:
        """At a URL each write uploads all rows, so a longer file waits for more of them."""
        least = 0 if self._is_local else self._rows // 10
        return waiting >= max(self._flush_every, least)

    def _next_step(self) -> int:
        self.start()
        return self._rows if self.current_step is None else self.step
