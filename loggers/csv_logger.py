"""The default logger: a folder for each run, with metrics.csv and hparams.yaml."""

import argparse
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

from fitlib.logger import Logger
from fitlib.loggers.csv_table import CSVTable
from fitlib.loggers.yaml_text import to_yaml
from fitlib.settings import check_count
from fitlib_strategies import storage
from fitlib_strategies.ranks import process_rank
from fitlib_strategies.storage import Location

__all__ = ["CSVLogger"]

_ID_FILE = ".run_id"


class CSVLogger(Logger):
    """Writes into `save_dir/name/version_N`, where N is the next free number unless it is given.

    A resumed run goes on in the folder that it had. Rows from after its checkpoint move to
    `metrics.superseded-N.csv`, so that `metrics.csv` stays one curve.
    """

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        check_count("flush_logs_every_n_steps", flush_logs_every_n_steps, 1)
        self._save_dir = storage.absolute(save_dir)
        self._name = name or ""
        self._version = version
        #: Whether `_version` is more than a guess at the next free one.
        self._settled = version is not None
        self._prefix = prefix
        self._flush_every = flush_logs_every_n_steps
        self._run_id: str | None = None
        self._table: CSVTable | None = None
        self._hparams: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        """The folder that holds this experiment's runs."""
        return storage.absolute(storage.join(self._save_dir, self._name))

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = max(self._numbers(), default=-1) + 1
        return self._version

    @property
    def log_dir(self) -> str:
        return self._folder(self.version)

    def run_folders(self) -> list[str]:
        if self._settled:
            return [self.log_dir]
        return [self._folder(number) for number in sorted(self._numbers(), reverse=True)] or [
            self.log_dir
        ]

    def start(self) -> None:
        if self._table is not None:
            return
        try:
            self._claim_folder()
            if not (run_id := self._id_of(self.log_dir)):
                run_id = uuid.uuid4().hex
                with storage.writing(storage.join(self.log_dir, _ID_FILE)) as file:
                    file.write(run_id.encode())
        except OSError as error:
            raise OSError(
                f"Cannot write logs to {self.root_dir}: {error.strerror or error}. "
                "Choose a writable folder, as with Fitter(default_root_dir=...)."
            ) from error
        storage.check_writable(self.log_dir, "logs")
        self._run_id, self._table = run_id, CSVTable(storage.join(self.log_dir, "metrics.csv"))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if (table := self._open_table()) is None:
            return
        prefix = f"{self._prefix}-" if self._prefix else ""
        row = {f"{prefix}{k}": v.item() if hasattr(v, "item") else v for k, v in metrics.items()}
        table.add(row | {"step": len(table) if step is None else step})
        if len(table.waiting) >= self._flush_every:
            table.flush()

    def log_hyperparams(self, params: Mapping[str, Any] | argparse.Namespace) -> None:
        if self._open_table() is not None:
            self._hparams |= params if isinstance(params, Mapping) else vars(params)
            with storage.writing(storage.join(self.log_dir, "hparams.yaml")) as file:
                file.write(to_yaml(self._hparams).encode())

    def save(self) -> None:
        if self._table is not None:
            self._table.flush()

    def state_dict(self) -> dict[str, Any]:
        return {"version": self.version, "run_id": self._run_id, "rows": len(self._table or ())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version = state_dict["version"]
        if process_rank() > 0:
            self._version, self._settled = version, True
            return
        # The id tells the run's own folder from a stranger's of the same number.
        run_id = self._id_of(self._folder(self.version if self._settled else version))
        if not run_id or run_id != state_dict["run_id"]:
            return
        if not self._settled:
            self._version, self._settled = version, True
        if (table := self._open_table()) is not None:
            table.cut_to(state_dict["rows"])

    def _open_table(self) -> CSVTable | None:
        """Return the table on rank 0. Modules may log from any rank, and before `fit`."""
        if process_rank() > 0:
            return None
        self.start()
        return self._table

    def _folder(self, version: int | str) -> str:
        return storage.join(
            self.root_dir, version if isinstance(version, str) else f"version_{version}"
        )

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(r"version_(\d+)", name) for name in storage.children(self.root_dir))
        return [int(each[1]) for each in found if each]

    def _claim_folder(self) -> None:
        """Take the next free number. On a local disk, runs that start together cannot share it."""
        while not self._settled:
            # The folder alone is no sign of another run: the user may have put files there.
            marks = (storage.join(self.log_dir, name) for name in (_ID_FILE, "metrics.csv"))
            self._settled = not any(map(storage.exists, marks)) and self._reserve()
            if not self._settled:
                self._version = None

    def _reserve(self) -> bool:
        if storage.is_local(self.log_dir):
            os.makedirs(self.log_dir, exist_ok=True)
            try:
                open(storage.join(self.log_dir, _ID_FILE), "x").close()
            except FileExistsError:
                return False
        return True

    def _id_of(self, folder: str) -> str | None:
        path = storage.join(folder, _ID_FILE)
        if not storage.exists(path):
            return None
        with storage.reading(path) as file:
            return file.read().decode()
