"""A CSV file that grows by rows and by columns, and is whole at any moment."""

import csv
import io
import os
from collections.abc import Iterable, Mapping

from fitlib.loggers.outbox import append
from fitlib.run_folder.files import free_name
from fitlib_strategies.io import storage

__all__ = ["CSVTable"]

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def _as_text(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA) else text


def _render(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


class CSVTable:
    """An existing file is continued."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._columns, rows, whole = self._read()
        self._written = len(rows)
        if not whole:
            self._rewrite(path, rows)

    def __len__(self) -> int:
        return self._written

    def extend(self, rows: Iterable[Mapping[str, object]]) -> None:
        """Write all rows or none."""
        added = [
            {_as_text(k): _as_text(v) if isinstance(v, str) else v for k, v in row.items()}
            for row in rows
        ]
        names = {name for row in added for name in row}
        can_append = storage.is_local(self.path) and os.path.exists(self.path)
        if can_append and names.issubset(self._columns):
            append(self.path, [self._lines(added)])  # in one piece, so that no reader sees a part
        else:
            columns, earlier, _ = self._read()
            self._rewrite(self.path, [*earlier, *added], sorted(names.union(columns)))
        self._written += len(added)

    def cut_to(self, count: int) -> None:
        """Keep the first rows, and move the others to a file of their own."""
        _, rows, _ = self._read()
        if len(rows) > count:
            self._rewrite(free_name(self.path, ".superseded-", first=1), rows[count:])
            self._rewrite(self.path, rows[:count])
            self._written = count

    def _read(self) -> tuple[list[str], list[dict[str, object]], bool]:
        """Return the columns, the rows, and whether no killed process has torn the last one."""
        if not storage.exists(self.path):
            return [], [], True
        with storage.reading(self.path) as file:
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        reader = csv.DictReader(io.StringIO(whole.decode("utf-8-sig"), newline=""))
        rows: list[dict[str, object]] = [dict(row) for row in reader]
        return list(reader.fieldnames or []), rows, whole == data

    def _rewrite(
        self, path: str, rows: list[dict[str, object]], columns: list[str] | None = None
    ) -> None:
        columns = columns or self._columns
        with storage.writing(path) as file:
            file.write(_render([columns]) + _render([r.get(c, "") for c in columns] for r in rows))
        self._columns = columns

    def _lines(self, rows: list[dict[str, object]]) -> bytes:
        return _render([row.get(name, "") for name in self._columns] for row in rows)
