"""Downloads, from a stand-in for the hub on this machine."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
import transformers
from huggingface_hub import constants
from support import cli

import augwise
from augwise.models.hub import fetch
from augwise.progress import Progress

COMMIT = "c0ffee" + "0" * 34
NAME = "someone/model"


class Hub(BaseHTTPRequestHandler):
    """It serves `folder` as NAME's branches `main` and `v2`, after giving each of its `failures`."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        file = self.server.folder / name
        if self.server.failures:
            return self.answer(*self.server.failures.pop(0))
        if repository != NAME:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", "v2", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not file.is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = file.read_bytes()
        return self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_GET = do_HEAD

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(teacher, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = shutil.copytree(teacher, tmp_path / "published")
    server.requests, server.failures, server.waits = [], [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", server.waits.append)
    set_offline(monkeypatch, False)
    yield server
    server.shutdown()
    server.server_close()


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)


def test_a_download_is_announced_and_made_once(hub, teacher, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("augwise.models.hub._NOTABLE_BYTES", 10_000)
    result = cli("embed", f"hf:{NAME}", folder, "--out", tmp_path / "a.npz")
    assert result.exit_code == 0 and result.stderr.count(f"Downloading {NAME} (") == 1
    hub.requests.clear()
    assert augwise.load(NAME).fingerprint() == augwise.load(teacher).fingerprint()
    assert not hub.requests


def test_offline_says_how_to_bring_the_model():
    with pytest.raises(augwise.InputError, match=f"hf download {NAME} --revision v2 --local-dir"):
        augwise.load(f"{NAME}@v2")


@pytest.mark.parametrize("downloader", ["augwise", "hub"])
def test_a_sharded_model_without_a_preprocessor_works_offline_once_downloaded(hub, downloader, teacher, monkeypatch):
    shutil.rmtree(hub.folder)
    transformers.AutoModel.from_pretrained(teacher).save_pretrained(hub.folder, max_shard_size="30KB")
    assert len(list(hub.folder.glob("*.safetensors"))) > 1
    if downloader == "augwise":
        augwise.load(NAME)
    else:
        for file in hub.folder.iterdir():
            huggingface_hub.hf_hub_download(NAME, file.name)
    set_offline(monkeypatch, True)
    assert augwise.load(NAME).fingerprint() == augwise.load(hub.folder).fingerprint()


def test_a_timm_model_of_the_hub_needs_no_second_request(hub):
    shutil.rmtree(hub.folder)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), hub.folder, safe_serialization=False)
    first = augwise.load(f"hf:{NAME}@v2").fingerprint()
    hub.requests.clear()
    assert augwise.load(f"timm:hf-hub:{NAME}@v2").fingerprint() == first and not hub.requests


def test_a_busy_hub_is_asked_again_when_it_says(hub):
    hub.failures += [(429, {"Retry-After": "7"}), (503, {})]
    assert augwise.load(NAME).dim == 16
    assert hub.waits == [7, 2]


@pytest.mark.parametrize(
    ("model", "failure", "message"),
    [
        (NAME, (429, {}), "still busy .429.. Try again"),
        (NAME, (403, {"X-Error-Code": "GatedRepo"}), f"gated model. Request access at https://huggingface.co/{NAME}"),
        (f"{NAME}@v9", None, "no revision 'v9'"),
        ("someone/else", None, "no public model"),
    ],
)
def test_a_refusal_names_its_cause(hub, model, failure, message):
    hub.failures += [failure] * 20 if failure else []
    with pytest.raises(augwise.InputError, match=message):
        augwise.load(model)


def test_a_mirror_need_not_say_why_a_file_is_missing(hub):
    hub.failures.append((404, {}))
    assert fetch(NAME, "absent.json", Progress()) is None


def test_a_revision_is_loaded(hub):
    assert augwise.load(f"{NAME}@v2").dim == 16
    assert not any("/main/" in path for path in hub.requests)
