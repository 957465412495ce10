"""One run's folder, and the files that say whose it is."""

import contextlib
import functools
import json
import math
import os
import re
import threading
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fitlib.recording.parameters import plain
from fitlib.run_folder import files, lease
from fitlib.run_folder.files import Shelf
from fitlib.run_folder.identity import Identity
from fitlib_strategies.io import storage

_ID, _IDENTITY, _ORIGIN, _STATUS = ".run_id", ".identity.json", ".origin.json", "status.txt"
_BID = ".bid-"
#: How deep to look in a run's `checkpoint_folder`, if it has not recorded that.
_DEPTH = 3
_HPARAMS_FILE = threading.Lock()


@dataclass(frozen=True)
class Origin:
    """What continuing a run needs beside its config: where and by what it was last started."""

    config: str = "config.yaml"
    folder: str = ""
    working_directory: str = ""
    script: str = ""


@dataclass(frozen=True)
class RunFolder:
    """A local folder or a URL, which need not exist yet. Only rank 0 writes through this class."""

    path: str
    #: Tells the run from a stranger in a folder of the same name. None if it is not known.
    id: str | None = None

    # Whose it is

    @classmethod
    def at(cls, path: str) -> "RunFolder":
        """Look at a folder, and change nothing. It has an id if a run has claimed it."""
        return cls(path, cls(path).read(_ID) or None)

    def reserve(self) -> bool:
        """Take it for a new run, unless it has one. Only one caller can."""
        # The folder alone is no sign of another run: the user may have put files there.
        if any(storage.exists(self.file(name)) for name in (_ID, "metrics.csv")):
            return False
        if not storage.is_local(self.path):
            return self._win()
        os.makedirs(self.path, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(self.file(_ID), "x"):
            return True
        return False

    def _win(self) -> bool:
        """At a URL, each contender first writes a file and then looks for those of others."""
        self.write(mine := f"{_BID}{uuid.uuid4().hex}", "")
        try:
            names = {name for name in storage.children(self.path) if name.startswith((_BID, _ID))}
            return names <= {mine} and self.claim().id is not None
        finally:
            storage.remove(self.file(mine))

    def claim(self) -> "RunFolder":
        """Return it with its run's id, which is drawn now if it has none."""
        if (found := self.at(self.path)).id is None:
            self.write(_ID, drawn := uuid.uuid4().hex)
            return RunFolder(self.path, drawn)
        return found

    def dissolve_into(self, other: "RunFolder") -> None:
        """Give up a folder that was only logged to ahead of a resume, for the resumed run's.

        Its points are set aside there, since that run has those of its own start. The user's files
        stay. So does the whole folder if a call of the Fitter or a tracker's run refers to it.
        """
        names = storage.children(self.path)
        if any(name.startswith((".", "run.yaml")) for name in names if name != _ID):
            return
        for path in storage.files_below(self.path, depth=100):
            name = path[len(self.path) + 1 :].replace(os.sep, "/")
            if name.startswith(("media/", "artifacts/")):
                storage.copy(path, other.file(name))
            elif found := re.match(r"metrics\.csv$|events(?=\.out\.tfevents\.[1-9])", name):
                storage.copy(path, files.superseded(other.file(found[0])))
            elif not name.startswith((_ID, _STATUS, "hparams.yaml", "events.out.tfevents.")):
                continue
            storage.remove(path)
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(folder)

    def is_live(self) -> bool:
        """Whether a `fit` is running in it now."""
        return lease.is_held(self.path)

    def identity(self) -> Identity | None:
        """Return which experiment its newest checkpoint is of, if it has recorded that."""
        return Identity.read(record) if (record := self._record()) else None

    def set_identity(self, identity: Identity, shelves: Iterable[Shelf]) -> None:
        """Record that, and where the run keeps checkpoints. The record survives a move."""
        listed = [(self.relative(folder), *rest) for folder, *rest in dict.fromkeys(shelves)]
        if (text := json.dumps(asdict(identity) | {"shelves": listed})) != self.read(_IDENTITY):
            self.write(_IDENTITY, text)

    def first_module(self) -> str | None:
        """Name the class that the run began with. This serves where it has no `identity`."""
        found = re.search(r'^module: "?([^"\n]+)', self.read("run.yaml") or "", re.MULTILINE)
        return found[1] if found else None

    def _record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.read(_IDENTITY) or "{}"))
        except ValueError:  # the checkpoints have the same
            return {}

    def is_source_of(self, checkpoint: Mapping[str, Any]) -> bool:
        """Whether this run wrote the checkpoint, wherever that lies."""
        ours = checkpoint.get("fitlib", {})
        states = [ours, *(state for _, state in ours.get("loggers", ()))]
        return self.id is not None and any(state.get("run_id") == self.id for state in states)

    def tracker_id(self, tracker: str, place: str) -> str | None:
        """Return a tracker's own name for the run, if it has the run in that place."""
        known_place, run_id = json.loads(self.read(f".{tracker}.id") or "[0, 0]")
        return str(run_id) if known_place == place else None

    def set_tracker_id(self, tracker: str, place: str, run_id: str) -> None:
        self.write(f".{tracker}.id", json.dumps([place, run_id]))

    def origin(self) -> Origin | None:
        try:
            return Origin(**json.loads(self.read(_ORIGIN) or ""))
        except (ValueError, TypeError):
            return None

    def set_origin(self, origin: Origin) -> None:
        self.write(_ORIGIN, json.dumps(asdict(origin)))

    def status(self) -> str:
        return (self.read(_STATUS) or "").strip()

    def set_status(self, status: str) -> None:
        with contextlib.suppress(Exception):  # a logger's writer tells of a folder that has failed
            self.write(_STATUS, f"{status}\n")

    # Its files

    @property
    def checkpoint_folder(self) -> str:
        """Where checkpoints go, unless their callback names a folder."""
        return self.file("checkpoints")

    def shelves(self) -> list[Shelf]:
        """List where the run keeps checkpoints. Others may share a place outside this folder."""
        listed = self._record().get("shelves") or [("checkpoints", _DEPTH)]
        return [Shelf(self.absolute(folder), *rest) for folder, *rest in listed]

    def relative(self, path: str) -> str:
        """Word a path for a record, which is to hold no credential and to survive a move."""
        inside = storage.join(self.path, "x").removesuffix("x")
        return "" if path == self.path else str(plain(path.removeprefix(inside)))

    def absolute(self, path: str) -> str:
        """Undo `relative`."""
        is_inside = storage.is_local(path) and not os.path.isabs(path)
        return storage.absolute(self.file(path)) if is_inside else path

    def contains(self, path: str) -> bool:
        return storage.is_inside(storage.join(path, "x"), self.path)

    def checkpoints(self) -> dict[str, float]:
        """Map those that lie in this folder to the times at which they were written."""
        shelves = (each for each in self.shelves() if self.contains(each.folder))
        return {path: at for each in shelves for path, at in files.checkpoints_in(*each).items()}

    def file(self, name: str) -> str:
        return storage.join(self.path, name)

    def free_name(self, name: str) -> str:
        """Return the name, with a number in it if it is taken."""
        return files.free_name(name, is_taken=lambda each: storage.exists(self.file(each)))

    def read(self, name: str) -> str | None:
        if not storage.exists(self.file(name)):
            return None
        with storage.reading(self.file(name)) as file:
            return file.read().decode(errors="replace")

    def write(self, name: str, text: str) -> None:
        storage.write(self.file(name), text.encode())

    def read_yaml(self, name: str) -> dict[str, Any]:
        """Raise `ValueError` if it is damaged. The packages of a `run.yaml` are left out."""
        import yaml

        text = self.read(name) or ""
        if name.startswith("run."):  # most of the file, and of the time to parse it
            text = text.partition("\npackages:")[0]
        try:
            values = yaml.load(text, _loader()) or {}
        except yaml.YAMLError as error:
            raise ValueError(error) from error
        if not isinstance(values, dict):
            raise ValueError("it holds no names with values")
        return values

    def add_hparams(self, added: Mapping[str, Any]) -> None:
        """Keep those of earlier starts, and of the other loggers in this folder."""
        with _HPARAMS_FILE:
            try:
                earlier = self.read_yaml("hparams.yaml")
            except ValueError:
                earlier = {}
            self.write_yaml("hparams.yaml", {**earlier, **added})

    def write_yaml(self, name: str, values: Mapping[str, Any]) -> None:
        """Write plain values: dicts, lists, text, numbers and None."""
        import yaml

        class Dumper(yaml.SafeDumper):
            pass

        def represent(dumper: Dumper, text: str) -> yaml.Node:
            """Quote all but single words. PyYAML would not quote 1e3, a number to other readers."""
            style = None if text.isidentifier() else '"'
            return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)

        Dumper.add_representer(str, represent)
        text = yaml.dump(values, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
        self.write(name, text)


@functools.cache
def _loader() -> Any:
    """A safe loader that shows the Python objects in Lightning's files by their names."""
    import yaml

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor("tag:yaml.org,2002:python/tuple", loader.construct_sequence)
    loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda _, name, node: name)
    return loader


@dataclass(frozen=True)
class Place:
    """What a `fit` tells the callbacks that save."""

    #: For those that name no folder. None if all do.
    checkpoint_folder: str | None
    #: None without a logger that has one.
    run_folder: RunFolder | None
    identity: Identity
    #: The checkpoint that the user has started the run from, which no saver may remove.
    source: str | None = None
