"""A CSV file that grows by rows and by columns, and is whole at any moment."""

import contextlib
import csv
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import NoReturn

from fitlib.process.console import shorten
from fitlib.recording.cells import as_cell, as_lines
from fitlib.run_folder.files import free_name, superseded
from fitlib_strategies.io import storage

_FREE_COPYING = 1 << 17  # bytes


class CSVTable:
    """Continues the file at `path`, and holds none of its rows in memory.

    A file that another program has left in another form is set aside, and `tell` hears of it.
    The file of a URL is a local copy, which is uploaded after each change.
    """

    def __init__(self, path: str, tell: Callable[[str], None]) -> None:
        self.path = self._file = storage.absolute(path)
        self._tell = tell
        self._columns: list[str] = []
        self._count = 0
        #: How many rows other programs have added since it was opened, less those that they took.
        self.gained = 0
        #: The bytes that the header may fill, and those that new columns have had copied.
        self._room = self._copied = 0
        #: Whether there may be empty lines, or rows that end before the last column.
        self._is_loose = False
        self._scratch = None
        if not storage.is_local(path):
            self._scratch = tempfile.TemporaryDirectory(prefix="fitlib-")
            self._file = os.path.join(self._scratch.name, "metrics.csv")
            if storage.exists(path):
                storage.copy(path, self._file)
        self._load()

    def __getattr__(self, name: str) -> NoReturn:
        """`logger.experiment` is this table, where code for Lightning may expect TensorBoard."""
        hint = ' For TensorBoard\'s writer, pass logger="tensorboard".' * name.startswith("add_")
        raise AttributeError(f"The table of a CSVLogger has no {name}.{hint}")

    def __len__(self) -> int:
        return self._count

    def extend(self, rows: Iterable[Mapping[str, object]]) -> None:
        """Write all rows or none."""
        added = [{as_cell(name): as_cell(value) for name, value in row.items()} for row in rows]
        self._catch_up()
        if new := {name for row in added for name in row}.difference(self._columns):
            self._widen(sorted(new))
        lines = as_lines([row.get(name, "") for name in self._columns] for row in added)
        size = storage.append(self._file, [lines])  # in one piece, so that no reader sees a part
        try:
            self._upload()
        except BaseException:
            os.truncate(self._file, size - len(lines))
            raise
        self._count += len(added)
        self._left_as = self._look()

    def cut_to(self, count: int) -> None:
        """Keep the first rows, and move the others to a file of their own."""
        self._catch_up()
        if self._count > count:
            self._copy(superseded(self.path), self._columns, count, self._count)
            self._rewrite(self._columns, count)
        self._upload()

    def close(self) -> None:
        """Leave the columns in order, and each row with a cell for all of them."""
        if self._is_loose and self._look() == self._left_as:
            self._rewrite(sorted(self._columns), self._count)
            self._upload()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _load(self) -> None:
        columns, count, self._is_loose = [], 0, False
        try:
            with contextlib.closing(_read(self._file)) as rows:
                columns = next(rows, [])
                for row in rows:
                    count += bool(row)
                    self._is_loose |= len(row) < len(columns)
        except FileNotFoundError:
            pass
        except (csv.Error, UnicodeError):
            self._set_aside(columns, count)
            return
        self._columns, self._count, self._room, self._left_as = columns, count, 0, self._look()

    def _set_aside(self, columns: list[str], count: int) -> None:
        """Keep all of the file under another name, and go on from the rows that could be read."""
        storage.copy(self._file, aside := free_name(self.path, ".set-aside-", first=1))
        start = f"goes on from row {count}" if count else "begins"
        self._tell(
            f"{shorten(self.path)} is not as fitlib wrote it, and is kept whole as "
            f"{os.path.basename(aside)}. A new one {start}."
        )
        self._columns = columns
        self._rewrite(columns or ["step"], count)

    def _catch_up(self) -> None:
        """Read the file again if another program has changed or deleted it."""
        if self._look() != self._left_as:
            before = self._count
            self._load()
            self.gained += self._count - before

    def _look(self) -> tuple[int, int, bytes] | None:
        with contextlib.suppress(FileNotFoundError), open(self._file, "rb") as file:
            status = os.fstat(file.fileno())
            return status.st_size, status.st_mtime_ns, file.read(256)  # the clock may be coarse
        return None

    def _widen(self, names: list[str]) -> None:
        """A longer header has all rows copied. Once that gets costly, it is given room to grow."""
        columns = [*self._columns, *names]
        if len(header := as_lines([columns])) <= self._room:
            with open(self._file, "r+b") as file:
                file.write(header)
            self._columns = columns
            return
        size = os.path.getsize(self._file) if self._count else 0
        self._copied += size
        is_costly = self._copied > 3 * size + _FREE_COPYING or self._room > 0
        self._rewrite(sorted(columns), self._count, 2 * len(header) if is_costly else 0)

    def _rewrite(self, columns: list[str], count: int, room: int = 0) -> None:
        self._copy(self._file, columns, 0, count, room)
        self._columns, self._count, self._room, self._is_loose = columns, count, room, room > 0
        self._left_as = self._look()

    def _copy(self, target: str, columns: list[str], start: int, stop: int, room: int = 0) -> None:
        """Write a range of the rows under a header that empty lines fill up to `room` bytes."""
        places = {name: place for place, name in enumerate(self._columns)}
        order = [places.get(name, len(places)) for name in columns]
        with storage.writing(target) as file, contextlib.closing(_read(self._file)) as old:
            file.write(as_lines([columns]).ljust(room, b"\n"))
            text = io.TextIOWrapper(file, encoding="utf-8", newline="")
            table = csv.writer(text)
            for row in itertools.islice(filter(None, old), start + 1, stop + 1) if stop else ():
                row += [""] * (len(places) + 1 - len(row))
                table.writerow([row[place] for place in order])
            text.detach()

    def _upload(self) -> None:
        if self._scratch is not None and self._columns:
            storage.copy(self._file, self.path)


def _read(path: str) -> Generator[list[str]]:
    """Give the header and the rows. Raise `csv.Error` at a line that `as_lines` would not write."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold any text
    line = ""
    with open(path, encoding="utf-8", newline="") as file:
        header: list[str] = []
        for row in csv.reader(((line := each) for each in file), strict=True):
            if not header:
                header = row
                if "step" not in row or len(set(row)) < len(row) or row[0].startswith("\ufeff"):
                    raise csv.Error
            if row and (len(row) > len(header) or not line.endswith("\r\n")):
                raise csv.Error
            yield row
