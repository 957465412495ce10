"""Reading checkpoints from an HTTP server on loopback, through the cache."""

import base64
import http.server
import threading
import urllib.parse
import zlib
from pathlib import Path

import pytest
import safetensors.torch

from fitlib import CheckpointError
from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights
from fitlib_strategies.io import storage
from tests.checkpoint.runs import fit, plain_weights


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer() if self.server.knows_head else self.send_error(405)

    def do_GET(self):
        self.server.downloads += 1
        self.server.login = self.headers["Authorization"]
        self.wfile.write(self.answer()[: self.server.breaks_at])

    def answer(self):
        data = self.server.files.get(urllib.parse.unquote(self.path.partition("?")[0]))
        self.send_response(404 if data is None else 200)
        self.send_header("Content-Length", len(data or b""))
        if self.server.sends_tags:
            self.send_header("ETag", zlib.crc32(data or b""))
        self.end_headers()
        return data or b""

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.downloads, server.breaks_at = {"/a": b"first"}, 0, None
        server.knows_head = server.sends_tags = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read(url):
    with storage.reading(url) as file:
        return file.read()


def cached():
    return [path.read_bytes() for path in Path("cache").rglob("*") if path.is_file()]


def test_a_checkpoint_is_downloaded_once_for_all_its_uses(server):
    fit(ModelCheckpoint("out", "a"), max_epochs=1)
    server.files["/é [1].ckpt"] = Path("out/a.ckpt").read_bytes()
    url = f"{server.url}/é [1].ckpt?key=a%20b"
    assert_same_weights(Regression.load_from_checkpoint(url), plain_weights(4))
    assert_same_weights(fit([], max_epochs=2, ckpt_path=url).model, plain_weights(8))
    assert server.downloads == 1


def test_safetensors_load_from_a_url(server):
    server.files["/w.safetensors"] = safetensors.torch.save(plain_weights(2))
    module = Regression()
    module.load_weights(f"{server.url}/w.safetensors?download=1")
    assert_same_weights(module, plain_weights(2))


@pytest.mark.parametrize("lacking", ["nothing", "knows_head", "sends_tags"])
def test_a_changed_file_replaces_the_cached_one(server, lacking):
    setattr(server, lacking, False)
    assert read(f"{server.url}/a") == b"first"
    server.files["/a"] = b"other"
    assert read(f"{server.url}/a") == b"other"
    assert cached() == [b"other"]


def test_the_cache_serves_with_a_warning_when_the_server_hangs_up(server):
    read(f"{server.url}/a")
    server.verify_request = lambda *arguments: False
    with pytest.warns(UserWarning, match="Using the cached copy"):
        assert read(f"{server.url}/a") == b"first"
    with pytest.raises(OSError, match=f"Cannot download {server.url}/b"):
        read(f"{server.url}/b")


def test_a_broken_download_is_not_kept(server):
    server.breaks_at = 2
    with pytest.raises(OSError, match="/a: the download ended after 2 of 5 bytes"):
        read(f"{server.url}/a")
    assert cached() == []


def test_a_file_that_does_not_load_is_not_kept(server):
    with pytest.raises(CheckpointError, match=f"{server.url}/a: it is not a checkpoint"):
        Regression.load_from_checkpoint(f"{server.url}/a")
    assert cached() == []


def test_a_missing_file_is_named(server):
    with pytest.raises(FileNotFoundError, match=f"no checkpoint at {server.url}/b"):
        Regression.load_from_checkpoint(f"{server.url}/b")


def test_a_url_is_no_place_to_save(server):
    with pytest.raises(OSError, match="can only be read"):
        fit(ModelCheckpoint(server.url), max_epochs=1)


def test_a_login_is_sent_and_never_shown(server):
    url = server.url.replace("//", "//me:made%2Fup@")
    assert read(f"{url}/a") == b"first"
    assert server.login == f"Basic {base64.b64encode(b'me:made/up').decode()}"
    with pytest.raises(FileNotFoundError, match=r"//\*\*\*@127[\d.:]+/b\?sig=\*\*\*: the"):
        read(f"{url}/b?sig=made-up")
