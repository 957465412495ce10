"""Read the one run below a folder back, through each tracker's own reader or files."""

import collections
import html
import io
import json
import os
import re
import subprocess
import sys
import wave
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas
import PIL.Image
import PIL.ImageSequence
import yaml


def _series():
    return collections.defaultdict(list)


@dataclass
class Seen:
    #: Each of these maps a name to its `(step, value)` pairs.
    scalars: dict = field(default_factory=_series)
    images: dict = field(default_factory=_series)
    audio: dict = field(default_factory=_series)
    text: dict = field(default_factory=_series)
    histograms: dict = field(default_factory=_series)
    videos: dict = field(default_factory=_series)
    tables: dict = field(default_factory=_series)
    hparams: dict = field(default_factory=dict)
    artifacts: dict = field(default_factory=dict)
    status: object = None

    def add_file(self, name, step, extension, data):
        if data.startswith(b"GIF"):
            frames = PIL.ImageSequence.all_frames(PIL.Image.open(io.BytesIO(data)))
            shown = [(each.info["duration"], np.asarray(each.convert("RGB"))) for each in frames]
            self.videos[name].append((step, shown))
        elif extension == "png":
            self.images[name].append((step, np.asarray(PIL.Image.open(io.BytesIO(data)))))
        elif extension == "wav":
            with wave.open(io.BytesIO(data)) as clip:
                samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2").tolist()
                self.audio[name].append((step, (clip.getframerate(), samples)))
        elif extension == "txt":
            self.text[name].append((step, data.decode()))
        elif not data.startswith(b"from,to,count"):
            rows = pandas.read_csv(io.BytesIO(data), header=None, dtype=str, keep_default_na=False)
            self.add_table(name, step, rows.values)
        else:
            self.histograms[name].append((step, list(pandas.read_csv(io.BytesIO(data))["count"])))

    def add_table(self, name, step, rows, show=str):
        self.tables[name].append((step, [[show(str(cell)) for cell in row] for row in rows]))

    def add_media_folder(self, folder):
        for name, data in files_in(folder).items():
            key, step, extension = re.fullmatch(r"(.*)/(\d+)(?:_\d+)?\.(\w+)", name).groups()
            self.add_file(key, int(step), extension, data)


def files_in(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def flattened(values, prefix=""):
    found = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        found |= flattened(value, f"{prefix}{name}/") if nested else {prefix + name: value}
    return found


def _as_shown(markup):
    return html.unescape(re.sub("<.*?>", "", markup))


def run_folder(root):
    [folder] = Path(root).glob("lightning_logs/version_*")
    return folder


def csv(root):
    seen, folder = Seen(), run_folder(root)
    table = pandas.read_csv(folder / "metrics.csv", keep_default_na=False, dtype=str)
    for row in table.to_dict("records"):
        step = int(row.pop("step"))
        for name in filter(row.get, row):
            seen.scalars[name].append((step, float(row[name])))
    seen.add_media_folder(folder / "media")
    seen.hparams = flattened(yaml.safe_load((folder / "hparams.yaml").read_text("utf-8")))
    seen.artifacts = files_in(folder / "artifacts")
    seen.status = (folder / "status.txt").read_text().strip()
    return seen


def tensorboard(root):
    from tensorboard.backend.event_processing import event_accumulator
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
    from tensorboard.plugins.text import text_plugin
    from tensorboard.util import tensor_util

    seen, folder = Seen(), run_folder(root)
    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    events = event_accumulator.EventAccumulator(str(folder), everything).Reload()
    tags = events.Tags()
    for tag in tags["scalars"]:
        seen.scalars[tag] = [(each.step, each.value) for each in events.Scalars(tag)]
    for tag in tags["images"]:
        for each in events.Images(tag):
            seen.add_file(tag, each.step, "png", each.encoded_image_string)
    for tag in tags["audio"]:
        for each in events.Audio(tag):
            seen.add_file(tag, each.step, "wav", each.encoded_audio_string)
    for tag in tags["tensors"]:
        for each in events.Tensors(tag):
            name = tag.removesuffix("/text_summary")
            if (cells := tensor_util.make_ndarray(each.tensor_proto)).ndim == 2:
                page = text_plugin.text_array_to_html(cells, True)
                rows = [re.findall("<td>(.*?)</td>", row, re.S) for row in page.split("<tr>")[1:]]
                seen.add_table(name, each.step, rows, _as_shown)
            else:
                seen.add_file(name, each.step, "txt", cells[0])
    for tag in tags["histograms"]:
        seen.histograms[tag] = [(e.step, e.histogram_value.bucket) for e in events.Histograms(tag)]
    page = {
        k: HParamsPluginData.FromString(v) for k, v in events.PluginTagToContent("hparams").items()
    }
    for name, value in page["_hparams_/session_start_info"].session_start_info.hparams.items():
        seen.hparams[name] = getattr(value, value.WhichOneof("kind"))
    seen.status = page["_hparams_/session_end_info"].session_end_info.status
    seen.artifacts = files_in(folder / "artifacts")
    return seen


def mlflow(root, uri=None):
    from mlflow import MlflowClient

    seen, client = Seen(), MlflowClient(uri or f"sqlite:///{root}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    run_id = run.info.run_id
    for name in run.data.metrics:
        history = client.get_metric_history(run_id, name)
        seen.scalars[name] = sorted((each.step, each.value) for each in history)
    seen.hparams, seen.status = run.data.params, run.info.status
    if client.list_artifacts(run_id):
        folder = Path(client.download_artifacts(run_id, ""))
        seen.add_media_folder(folder / "media")
        for name, data in files_in(folder).items():
            if found := re.fullmatch(r"images/(.*)\+step\+(\d+)\+.*\.png", name):
                seen.add_file(found[1].replace("~", "/"), int(found[2]), "png", data)
            elif not name.startswith(("images/", "media/")):
                seen.artifacts[name] = data
    return seen


def aim(root):
    from aim import Repo
    from aim.storage.context import Context

    seen, repo = Seen(), Repo(str(root))
    [run] = repo.iter_runs()
    for metric in run.metrics():  # `metric.values.tolist()` would fill all memory
        seen.scalars[metric.name] = sorted((step, each[0]) for step, each in metric.data.items())
    getters = {
        "images": run.get_image_sequence,
        "audios": run.get_audio_sequence,
        "texts": run.get_text_sequence,
        "distributions": run.get_distribution_sequence,
    }
    for kind, traces in run.collect_sequence_info(tuple(getters), skip_last_value=True).items():
        for name, context in ((trace["name"], Context(trace["context"])) for trace in traces):
            for step, (value, *_) in getters[kind](name, context).data.items():
                if kind == "images":
                    seen.add_file(name, step, "png", bytes(value.storage["data"]))
                elif kind == "audios":
                    seen.add_file(name, step, "wav", value.get().read())
                elif kind == "texts":
                    extension = "csv" if context["kind"] == "table" else "txt"
                    seen.add_file(name, step, extension, value.data.encode())
                else:
                    seen.histograms[name].append((step, value.weights.tolist()))
    seen.hparams, seen.status = flattened(run["hparams"]), run["status"]
    for name, artifact in run.artifacts.items():
        seen.artifacts[name] = Path(artifact.download(f"{root}/downloads")).read_bytes()
    return seen


def wandb(root):
    seen = Seen()
    logs = sorted(Path(root).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    assert len({log.name for log in logs}) == 1  # it holds the run's id
    for log in logs:
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", log]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        for record in map(json.loads, lines):
            body = record.get(record["type"])
            if record["type"] == "history":
                _add_wandb_row(seen, body["item"], log.parent / "files")
            elif record["type"] == "config":
                seen.hparams |= flattened(body["update"])
            elif record["type"] == "artifact" and body["type"] != "run_table":
                folder = "checkpoints/" if body["type"] == "model" else ""
                for entry in body["manifest"]["contents"]:
                    seen.artifacts[folder + entry["path"]] = Path(entry["local_path"]).read_bytes()
            elif record["type"] == "exit":
                seen.status = body.get("exit_code", 0)
    return seen


def _add_wandb_row(seen, row, files):
    step = row.pop("trainer/global_step")
    name = next((key.removesuffix("._type") for key in row if key.endswith("._type")), None)
    if name is None:
        for key in (key for key in row if not key.startswith("_")):
            seen.scalars[key].append((step, float(row[key])))
    elif row[f"{name}._type"] == "histogram":
        seen.histograms[name].append((step, row[f"{name}.values"]))
    elif (path := files / row[f"{name}.path"]).suffix == ".json":
        table = json.loads(path.read_text("utf-8"))
        seen.add_table(name, step, [table["columns"], *table["data"]])
    elif path.suffix == ".html":
        shown = re.search(r"<pre>([^<]*)</pre>", path.read_text("utf-8"))[1]
        seen.text[name].append((step, html.unescape(shown)))
    else:
        seen.add_file(name, step, path.suffix[1:], path.read_bytes())


def clearml(root):
    """A server keeps the last value of a step. An offline session must not need that."""
    _, task_id = json.loads((run_folder(root) / ".ClearMLLogger.id").read_text())
    seen, folder = Seen(), Path(os.environ["CLEARML_CACHE_DIR"], "offline", task_id)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    for event in (event for line in lines for event in json.loads(line)):
        name, step = event["metric"], event["iter"]
        if name == "non-finite values":
            name, value = event["variant"].split(" is ")
            seen.scalars[name].append((step, float(value)))
        elif event["type"] == "training_stats_scalar":
            seen.scalars[event["variant"]].append((step, event["value"]))
        elif event["type"] == "plot":
            if (plot := json.loads(event["plot_str"])["data"][0])["type"] == "table":
                rows = [
                    np.ravel(plot["header"]["values"]),
                    *zip(*plot["cells"]["values"], strict=True),
                ]
                seen.add_table(name, step, rows, _as_shown)
            else:
                seen.histograms[name].append((step, plot["y"]))
        else:
            seen.add_file(name, step, event["url"][-3:], Path(event["url"]).read_bytes())
    task = json.loads((folder / "task.json").read_text())
    general = task.get("hyperparams", {}).get("General", {})
    seen.hparams = {name: each["value"] for name, each in general.items()}
    for artifact in task["execution"].get("artifacts", ()):
        seen.artifacts[artifact["key"]] = Path(artifact["uri"]).read_bytes()
    [seen.status] = task["tags"]
    return seen
