"""Checkpoints in local folders, in memory, on S3 and on FTP, read back without fitlib."""

import contextlib
import io
import os
import resource
import threading
import uuid
from pathlib import Path

import boto3
import fsspec
import pytest
import s3fs
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer
from werkzeug.serving import make_server

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights
from fitlib_strategies import AsyncCheckpointIO, TorchCheckpointIO
from fitlib_strategies.io import storage
from tests.checkpoint.runs import fit, plain_weights, steps_in


class S3Server:
    """moto on loopback. It answers 403 to the requests that `refuses` picks."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.refuses = lambda request: False

    def __call__(self, request, respond):
        if not self.refuses(request):
            return self.moto(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]


@pytest.fixture(scope="module")
def s3_server():
    app = S3Server()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        app.client = boto3.session.Session().client("s3")
        yield app
        s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()


@pytest.fixture
def bucket(s3_server):
    name, client = uuid.uuid4().hex, s3_server.client
    s3_server.refuses = lambda request: False
    client.create_bucket(Bucket=name)

    def files():
        keys = [each["Key"] for each in client.list_objects_v2(Bucket=name).get("Contents", ())]
        return {key: client.get_object(Bucket=name, Key=key)["Body"].read() for key in keys}

    return f"s3://{name}", files


@pytest.fixture
def ftp_root(tmp_path):
    users = DummyAuthorizer()
    users.add_user("me", "made-up-login", str(tmp_path), perm="elradfmw")
    handler = type("Handler", (FTPHandler,), {"authorizer": users})
    server, done = FTPServer(("127.0.0.1", 0), handler, IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(timeout=0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://me:made-up-login@127.0.0.1:{server.address[1]}"
    done.set()
    thread.join()


@pytest.fixture(params=["local", "file", "memory", "s3", "ftp"])
def store(request, tmp_path):
    """A root, and a function that reads all files below it without fitlib."""
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    if request.param == "memory":
        root, held = f"/{uuid.uuid4().hex}/", fsspec.filesystem("memory").store
        return f"memory:/{root}", lambda: {
            name.removeprefix(root): file.getvalue()
            for name, file in held.items()
            if name.startswith(root)
        }
    root = ("file://" if request.param == "file" else "") + str(tmp_path)
    return request.getfixturevalue("ftp_root") if request.param == "ftp" else root, lambda: {
        path.relative_to(tmp_path).as_posix(): path.read_bytes()
        for path in tmp_path.rglob("*")
        if path.is_file()
    }


def steps(files):
    return {name: torch.load(io.BytesIO(data))["global_step"] for name, data in files().items()}


def write(path, data):
    with storage.writing(path) as file:
        file.write(data)


@pytest.mark.parametrize("background", [False, True])
def test_a_run_saves_prunes_and_resumes_under_odd_names(store, background):
    (root, files), scores = store, [2.0, 1.0, 3.0]
    for epochs in (1, 3):
        folder = storage.join(root, "run [1] é")
        saver = ModelCheckpoint(folder, "{epoch}/[a]", "score", save_last=True)
        plugins = AsyncCheckpointIO() if background else None
        fitter = fit(saver, scores, ckpt_path="last", max_epochs=epochs, plugins=plugins)
    assert fitter.ckpt_path.endswith("last.ckpt")
    assert_same_weights(fitter.model, plain_weights(12))
    assert steps(files) == {"run [1] é/epoch=1/[a].ckpt": 8, "run [1] é/last.ckpt": 12}
    assert_same_weights(Regression.load_from_checkpoint(saver.best_model_path), plain_weights(8))


def test_the_default_run_folder_works_on_every_store(store):
    root, files = store
    for epochs in (1, 2):
        fit([], max_epochs=epochs, logger=True, default_root_dir=root, ckpt_path="last")
    folder = "lightning_logs/version_0/checkpoints"
    found = {name for name in files() if name.endswith(".ckpt")}
    assert found == {f"{folder}/last.ckpt", f"{folder}/epoch=1-step=8.ckpt"}


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(store):
    root, files = store
    write(storage.join(root, "a"), b"old")
    with contextlib.suppress(KeyboardInterrupt), storage.writing(storage.join(root, "a")) as file:
        file.write(b"half")
        file.flush()
        assert files()["a"] == b"old"
        raise KeyboardInterrupt
    assert files() == {"a": b"old"}


def test_brackets_and_stars_are_no_pattern(store):
    root, files = store
    for name in ("e-a", "e-[a]", "e-*"):
        write(storage.join(root, name), name.encode())
    storage.rename(storage.join(root, "e-[a]"), storage.join(root, "f-[a]"))
    storage.remove(storage.join(root, "e-*"))
    assert files() == {"e-a": b"e-a", "f-[a]": b"e-[a]"}


def test_a_missing_file_and_a_folder_are_named(store):
    root, _ = store
    write(storage.join(root, "folder", "a"), b"a")
    with pytest.raises(FileNotFoundError, match="no checkpoint at .*missing"):
        TorchCheckpointIO().load_checkpoint(storage.join(root, "missing"))
    with pytest.raises(IsADirectoryError, match="folder is a folder"):
        TorchCheckpointIO().load_checkpoint(storage.join(root, "folder"))


def test_a_link_is_written_through():
    Path("link").symlink_to("target")
    write("link", b"new")
    assert Path("link").is_symlink()
    assert Path("target").read_bytes() == b"new"


@pytest.mark.parametrize("background", [False, True])
def test_a_write_that_the_system_cuts_short_raises_and_keeps_the_earlier_files(background):
    def options():
        return {"plugins": AsyncCheckpointIO() if background else None, "ckpt_path": "last"}

    def shrink(fitter):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fit(ModelCheckpoint("out", "{epoch}", save_last=True), max_epochs=1, **options())
    callbacks = [ModelCheckpoint("out", "{epoch}", save_last=True), {"on_window_end": shrink}]
    try:  # Python ignores SIGXFSZ, so the write fails as it does on a full disk
        with pytest.raises(OSError, match="Cannot write the checkpoint .*epoch=1.ckpt: File too"):
            fit(callbacks, max_epochs=3, **options())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_in("out") == {"epoch=0.ckpt": 4, "last.ckpt": 4}


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_upload_raises_and_keeps_the_earlier_files(s3_server, bucket, background):
    root, files = bucket
    s3_server.refuses = lambda r: r["REQUEST_METHOD"] == "PUT" and "epoch=1" in r["PATH_INFO"]
    saver = ModelCheckpoint(root, "{epoch}", save_last=True)
    with pytest.raises(OSError, match=f"Cannot write the checkpoint {root}/epoch=1.ckpt"):
        fit(saver, max_epochs=3, plugins=AsyncCheckpointIO() if background else None)
    assert steps(files) == {"epoch=0.ckpt": 4, "last.ckpt": 4}


def test_an_error_of_the_clients_own_class_names_the_file(s3_server):
    options = {"client_kwargs": {"region_name": "no such region"}}
    with pytest.raises(OSError, match="Cannot write the checkpoint s3://bucket/a.ckpt: .*region"):
        TorchCheckpointIO().save_checkpoint({}, "s3://bucket/a.ckpt", options)


def test_a_missing_bucket_is_an_error_before_step_one(bucket):
    with pytest.raises(OSError, match="Cannot write checkpoints to s3://missing/run"):
        fit(ModelCheckpoint("s3://missing/run"), max_epochs=1, ckpt_path="last")


def test_a_failed_listing_is_no_fresh_start(s3_server, bucket):
    root, _ = bucket
    fit(ModelCheckpoint(f"{root}/run"), max_epochs=1)
    s3_server.refuses = lambda request: "list-type" in request["QUERY_STRING"]
    with pytest.raises(OSError, match=f"Cannot look for checkpoints in {root}/run"):
        fit(ModelCheckpoint(f"{root}/run"), max_epochs=2, ckpt_path="last")


def test_a_listing_shows_what_another_client_has_written(s3_server, bucket):
    root, _ = bucket
    write(f"{root}/run/a", b"a")
    assert storage.children(f"{root}/run") == ["a"]
    s3_server.client.put_object(Bucket=root.removeprefix("s3://"), Key="run/b", Body=b"b")
    assert storage.children(f"{root}/run") == ["a", "b"]
