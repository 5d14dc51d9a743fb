"""A URL's password or token reaches no file and no message."""

import base64
import http.server
import json
import logging
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
import tenacity
import torch
from fsspec.implementations.memory import MemoryFileSystem

from tests.tiny_runs import tiny_config
from tpu_detection import InputError, load_config, train
from tpu_detection.cli import main
from tpu_detection.credentials import without_secrets
from tpu_detection.data.reading.remote import local_copy
from tpu_detection.models.build import build_model
from tpu_detection.runs import run_lock
from tpu_detection.runs.saved_model import open_saved
from tpu_detection.storage import location as storage
from tpu_detection.storage.location import Location
from tpu_detection.training.planning.request import Request

CONFIG = tiny_config("fasterrcnn", model={"stages": 3})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://host/w.pth?X-Amz-Signature=a/b.&id=7", "https://host/w.pth?id=7"),
        ("https://host/w.pth?sig=a.", "https://host/w.pth"),
        ("No https://token@host:80/a?b=c@d. Check it.", "No https://host:80/a. Check it."),
        ("s3://key:a/b?c@d@bucket/a@b", "s3://bucket/a@b"),
        ("zip://set::simplecache::ftp://ann:pw@host/a.zip?t=1", "zip://set::simplecache::ftp://host/a.zip"),
        ("https:/ann:pw@host/a", "https:/host/a"),
        ("abfs://container@account/a", None),
        ("http://[::1]:80/a@b and http://host:80/a@b", None),
        ("photos/what?.png", None),
    ],
)
def test_only_the_secrets_are_taken_out(text, expected):
    assert without_secrets(text) == (expected or text)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "tpu_detection")


def assert_nothing_leaked(*texts):
    assert "SECRET" not in " ".join([*texts, *map(str, Path().rglob("*"))])
    assert not [path for path in Path().rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It gives weights to whoever has its `token`, in the query or as a password."""
    torch.save(build_model(CONFIG, 4).state_dict(), file := tmp_path_factory.mktemp("served") / "w.pth")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            if self.server.token not in self.path + login:
                return self.send_error(403, f"No access to {self.path}")
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(file.read_bytes())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize(
    ("form", "in_config", "by_a_release"),
    [("http://{host}/w.pth?sig={token}", False, True), ("http://ann:{token}@{host}/w.pth", True, False)],
)
def test_a_renewed_token_resumes_the_run(shapes, server, caplog, monkeypatch, form, in_config, by_a_release):
    def start(token, out=None, **options):
        server.token, url = token, form.format(host=f"127.0.0.1:{server.server_port}", token=token)
        given = {"config": CONFIG.updated(model={"weights": url})} if in_config else {"config": CONFIG, "weights": url}
        return train(shapes, out, device="cpu", **given, **options)

    with monkeypatch.context() as patch:
        if by_a_release:  # They stored the URL as it was given.
            patch.setattr(Request, "digest", property(Request._digest))
            patch.setattr(type(CONFIG), "without_secrets", lambda self: self)
        start("OLD_TOKEN" if by_a_release else "SECRET_1", max_hours=1e-9)
    (run,) = Path("runs").iterdir()
    assert start("SECRET_2")["resumed_from_step"] == 1 and list(Path("runs").iterdir()) == [run]
    Location.of(run / "checkpoints").remove()  # As if it had been killed before its first.
    assert start("SECRET_3", run, max_hours=1e-9)["steps"] == 1
    assert_nothing_leaked(caplog.text)


class Vault(MemoryFileSystem):
    """A store that takes a login, and quotes a wrong password as clients do."""

    protocol = "vault"

    def __init__(self, password=None, **options):
        super().__init__(**options)
        self.password = password

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url).get("password")}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("vault://").rpartition("@")[2])

    def _refuse(self, *_, **__):
        raise PermissionError(f"530 Login with {self.password} failed")

    def __getattribute__(self, name):
        is_refused = name in ("ls", "info", "cat_file") and "WRONG" in self.password
        return super().__getattribute__("_refuse" if is_refused else name)


@pytest.fixture
def vault(monkeypatch):
    fsspec.register_implementation("vault", Vault, clobber=True)
    monkeypatch.setattr(storage.RETRIES, "wait", tenacity.wait_none())
    monkeypatch.setattr(run_lock, "RENEW_SECONDS", 0.5)
    yield
    Vault.store.clear()


def test_data_config_and_run_behind_a_password(vault, shapes, capsys):
    for path in shapes.iterdir():
        Location.of(f"memory://shapes/{path.name}").write(path.read_bytes())
    Location.of("memory://c/c.yaml").write(CONFIG.to_yaml().encode())

    def command(password, *more):
        at = f"vault://ann:{password}@"
        flags = ["--data", f"{at}shapes", "--config", f"{at}c/c.yaml", "--device", "cpu"]
        return main(["train", *flags, *(each.format(at) for each in more)])

    assert command("SECRET_1", "--out", "{}run", "--max-hours", "1e-9") == command("SECRET_2", "--out", "{}run") == 0
    assert json.loads(Location.of("memory://run/metrics.json").read())["resumed_from_step"] == 1
    assert command("SECRET_3", "--resume-from", "{}run") == 0 and Path("runs/shapes/report.html").exists()
    assert len(list(Path("cache/tpu_detection/data").iterdir())) == 1
    assert not [key for key, file in Vault.store.items() if b"SECRET" in file.getvalue()]
    assert_nothing_leaked(*capsys.readouterr())


@pytest.mark.parametrize("read", [local_copy, load_config, lambda url: open_saved(url, to_train=True)])
@pytest.mark.parametrize(
    "url", ["vault://ann:WRONG_SECRET@a/b", "simplecache::memory://ann:SECRET@a/b", "memory://a/b.pth?sig=SECRET"]
)
def test_no_traceback_has_it(vault, read, url):
    with pytest.raises(InputError) as raised:
        read(url)
    assert_nothing_leaked(*traceback.format_exception(raised.value))


def test_no_mistake_prints_it(server, shapes, capsys):
    server.token, url = "other", f"http://127.0.0.1:{server.server_port}/w.pth?sig=SECRET"
    Path("broken.yml").write_text(f"model: {{weights: '{url}'")
    start = f"train --data {shapes} --device cpu"
    for command in (
        f"{start} --weights {url} --weights {url}2",
        f"{start} --set model.weights_backbone={url}.safetensors",
        f"{start} --config broken.yml",
        f"predict --checkpoint run {url}",
    ):
        assert main(command.split()) == 1
    with pytest.raises(SystemExit):
        main([*start.split(), url])
    Path("broken.yml").unlink()
    assert_nothing_leaked(*capsys.readouterr())


def test_a_name_joins_the_path_of_a_url():
    for url, joined in [("https://h/a/?t=1/2", "https://h/a/b?t=1/2"), ("zip://a::gs://z", "zip://a/b::gs://z")]:
        file = Location.of(url) / "b"
        assert (file.text, file.name, file.parent) == (joined, "b", Location.of(url))
