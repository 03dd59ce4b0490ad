"""The command, and its server's answers."""

import csv
import json
import logging
import shlex
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from xml.etree import ElementTree

import numpy as np
import pytest
from support import cli, cli_json, new_encoder, noise_images, read, refusal, snapshot, write_classes

import augwise
from augwise.labelling.server import token_for
from augwise.progress import Progress


class Page:
    """A program that uses the address which the command prints."""

    def __init__(self, url):
        self.url = url

    def state(self):
        return json.load(urlopen(self.url + "state"))["state"]

    def post(self, action, body):
        address = f"{self.url}{action}?table={self.state()['table']}"
        return json.load(urlopen(Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})))

    def label(self, count):
        for _ in range(count):
            item = self.state()["queue"][0]
            answer = self.post("labels", {"changes": [item | {"labels": [item["path"].split("/")[0]], "was": None}]})
        return answer["state"]

    def wait_for(self, condition):
        while not condition(background := self.state()["background"]):
            assert background["failures"] == []
            time.sleep(0.2)


@pytest.fixture
def labelling():
    """Runs the command until `use` has done with its page, and then presses Ctrl-C."""

    def run(use, *arguments):
        def use_and_stop(url):
            try:
                use(Page(url))
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        def when_announced(record):
            users.append(pool.submit(use_and_stop, record.getMessage()))
            return True

        users, address = [], logging.getLogger("augwise.address")
        address.addFilter(when_announced)
        address.setLevel(logging.INFO)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with ThreadPoolExecutor(1) as pool:
            try:
                result = cli("label", *arguments, "--port", 0, "--no-browser")
            finally:
                signal.signal(signal.SIGINT, before)
                address.removeFilter(when_announced)
                address.handlers = []
        assert result.exit_code == 0, result.stderr
        users[0].result()
        return result

    return run


def test_the_command_serves_on_loopback_until_ctrl_c_and_others_take_its_table(
    trained, folder, table, tmp_path, labelling
):
    result = labelling(lambda page: page.label(12), trained.out, folder, "--labels", table)
    assert result.stdout.startswith("http://127.0.0.1:") and "12 of the 60" in result.stdout
    assert augwise.predict(trained.out, folder, tmp_path / "out.csv", labels=table, quiet=True).images == 60
    assert len(augwise.suggest(trained.out, folder, tmp_path / "next.csv", labels=table, count=5).suggested) == 5


def test_bad_options_are_refused_before_any_work(folder, table, tmp_path):
    command = ("label", "no-such-model", folder, "--labels")
    (predictions := tmp_path / "predictions.csv").write_text("path,label\nreds/0.png,a\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(*command, table, "--port", taken.getsockname()[1])
    assert "ending in .csv" in refusal(*command, tmp_path / "labels.xlsx")
    assert "--classes" in refusal(*command, table, "--tasks", tmp_path / "tasks.json")
    assert "among this command's inputs" in refusal(*command, predictions, "--overwrite")
    table.write_text("item,price\npen,1.5\n")
    assert "labels no image" in refusal(*command, table)


def test_a_folder_without_a_readable_image_is_refused(trained, table, tmp_path, monkeypatch):
    monkeypatch.setattr("augwise.labelling.background._SECONDS_BEFORE_SERVING", None)
    (data := tmp_path / "images").mkdir()
    (data / "broken.png").write_bytes(b"no image")
    assert "No image" in refusal("label", trained.out, data, "--labels", table, "--port", 0, "--no-browser")


def test_only_the_page_itself_is_answered_and_only_with_images(open_session, app_of, table):
    session = open_session()
    client, body = app_of(session).test_client(), {"changes": [{"path": "reds/0.png", "labels": ["a"], "was": None}]}
    address = f"/token/labels?table={session.ledger.key}"
    for headers in ({"Host": "example.test"}, {"Origin": "http://localhost:1"}, {"Sec-Fetch-Site": "same-site"}):
        answers = [client.post(address, json=body, headers=headers)]
        answers += [client.get(path, headers=headers) for path in ("/token/state", "/token/image?path=reds/0.png")]
        assert {answer.status_code for answer in answers} <= {400, 403}
    assert client.post(address, data=json.dumps(body)).status_code == 415
    assert client.post("/token/labels?table=another", json=body).status_code == 409
    assert client.post(address, json={"changes": 3}).status_code == 409
    assert not table.exists()
    assert client.post(address, json=body).json["state"]["labelled"] == 1
    for path in (f"image?path={table}", "image?path=reds/../reds/0.png", "page/../server.py", "labels.csv"):
        assert client.get(f"/token/{path}").status_code == 404
    assert client.get("/token/image?path=reds/0.png").mimetype == "image/png"


def test_nothing_is_served_without_the_token(open_session, app_of, table):
    session = open_session()
    app = app_of(session)
    client, body = app.test_client(), {"changes": [{"path": "reds/0.png", "labels": ["a"], "was": None}]}
    for start in ("/", "/tokem/", "/é/"):
        answers = [client.get(start + path) for path in ("", "state", "image?path=reds/0.png", "list/labelled")]
        answers.append(client.post(f"{start}labels?table={session.ledger.key}", json=body))
        assert {answer.status_code for answer in answers} == {403}
    assert not table.exists()
    for_the_browser = f"/{app.config['ONE_TIME_TOKEN']}/"
    assert client.get(for_the_browser).location == "/token/"
    assert client.get(for_the_browser).status_code == 403


def test_a_table_keeps_its_token_and_only_its_owner_can_read_it(table, tmp_path, monkeypatch):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    token = token_for(table, Progress())
    assert token_for(table, Progress()) == token != token_for(tmp_path / "other.csv", Progress())
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "cache/tokens").iterdir()} == {0o600}


def test_media_types_do_not_come_from_the_system(open_session, app_of, monkeypatch):
    monkeypatch.setattr("mimetypes.guess_type", lambda *_, **__: ("text/plain", None))
    client = app_of(open_session()).test_client()
    types = [client.get(f"/token/{name}").mimetype for name in ("", "page/label.js", "page/label.css")]
    assert types == ["text/html", "text/javascript", "text/css"]


def test_the_default_table_is_not_given_to_another_folder(trained, folder, tmp_path, monkeypatch, labelling):
    monkeypatch.chdir(tmp_path)
    labelling(lambda page: page.label(1), trained.out, folder)
    other = write_classes(tmp_path / "other")
    assert "holds the labels of" in refusal("label", trained.out, other)
    assert "Give the images" in refusal("label", trained.out)


def test_a_saved_classifier_guesses_before_the_first_label(trained, folder, table, tmp_path, labelling):
    def use(page):
        page.wait_for(lambda background: background["embedded"] == 60)
        while (state := page.state())["covered"] != 60:
            assert state["notes"] == []
        assert [each["name"] for each in state["classes"]] == ["blues", "greens", "reds"]
        batch = json.load(urlopen(page.url + "list/batch?class=reds"))["items"]
        assert batch[0]["path"].startswith("reds/")
        with pytest.raises(HTTPError, match="409"):
            page.post("rename", {"old": "reds", "name": "pinks"})
        page.label(12)

    saved = augwise.predict(trained.out, folder, tmp_path / "old.csv", robust="none", quiet=True).classifier
    new = write_classes(tmp_path / "new", seed=1)
    table.write_text("path,label\nreds/0.png,Reds\n")
    result = labelling(use, trained.out, new, "--fit", saved, "--labels", table)
    assert "of the rest to be right" in result.stdout and f"--fit {saved} --update" in result.stdout


@pytest.mark.slow
def test_one_command_adapts_and_writes_what_the_separate_verbs_would(
    default_teacher, folder, tmp_path, monkeypatch, labelling
):
    def whole_job(page):
        assert page.label(24)["background"]["model"].startswith("The pretrained model is in use")
        page.wait_for(lambda background: "Cross-validated on 24 of your labels" in background["model"])
        page.post("write", {})
        page.wait_for(lambda background: len(background["written"]) == 4)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "predictions.csv").write_text("mine")
    first = json.loads(labelling(whole_job, folder, "--minutes", 0.2, "--json").stdout)
    names = ["predictions-2.csv", "predictions-2.html", "predictions-2.classifier.safetensors", "classifier-2.onnx"]
    assert first["written"] == names and (tmp_path / "classifier-2.onnx").is_file()
    assert (tmp_path / "predictions.csv").read_text() == "mine"
    augwise.predict(first["model"], folder, "separate.csv", labels="labels.csv", quiet=True)
    assert (tmp_path / "separate.csv").read_text() == (tmp_path / "predictions-2.csv").read_text()

    run = snapshot(tmp_path / "runs/adapted")
    again = labelling(lambda page: page.wait_for(lambda found: "Cross-validated" in found["model"]), folder, "--json")
    assert [json.loads(again.stdout)[key] for key in ("model", "labelled")] == [first["model"], 24]
    assert snapshot(tmp_path / "runs/adapted") == run and augwise.load("runs/adapted").dim > 0


@pytest.mark.slow
def test_adapting_uses_a_finished_run_goes_on_or_takes_another_folder(
    default_teacher, tmp_path, monkeypatch, labelling
):
    def adapted(page):
        page.wait_for(lambda background: "From 20 labels on" in background["model"])

    monkeypatch.chdir(tmp_path)
    first, second = write_classes(Path("first")), write_classes(Path("second"), seed=1)
    for data, run in ((first, "runs/adapted"), (second, "runs/adapted-2")):
        augwise.adapt(data, run, method="none", quiet=True)
    Path("runs/adapted-2/encoder.safetensors").unlink()  # as if it had been stopped
    shutil.copy(first / "reds/0.png", second / "reds/added.png")
    shutil.copy(second / "reds/0.png", first / "reds/added.png")
    earlier = snapshot(Path("runs/adapted"))

    assert json.loads(labelling(lambda page: page.label(1), first, "--json").stdout)["model"] == "runs/adapted"
    result = labelling(adapted, second, "--labels", "second.csv", "--minutes", 0.05)
    assert "Adapted the model, in runs/adapted-3" in result.stderr
    Path("runs/adapted-3/encoder.safetensors").unlink()
    assert "in runs/adapted-3" in labelling(adapted, second, "--labels", "second.csv").stderr
    assert snapshot(Path("runs/adapted")) == earlier


@pytest.mark.slow
def test_the_closing_command_has_every_flag_and_works_in_the_folder_of_images(
    trained, tmp_path, monkeypatch, labelling
):
    monkeypatch.chdir(write_classes(tmp_path / "my images"))
    flags = ("--size", 24, "--frame", "whole", "--labels", "my labels.csv", "--target", "kind", "--json")
    first = json.loads(labelling(lambda page: page.label(12), trained.out, ".", *flags).stdout)
    predicted = cli_json(*shlex.split(first["command"])[1:], "--robust", "none")
    assert sum(predicted["expected"]["labels"].values()) == 12
    assert augwise.load(trained.out, classifier=predicted["classifier"]).spec.size == 24
    again = json.loads(labelling(lambda page: page.label(1), trained.out, ".", *flags).stdout)
    assert (again["images"], again["labelled"]) == (60, 13) and again["command"].endswith("predictions-2.csv")


@pytest.mark.slow
def test_the_last_step_fine_tunes_and_writes_again(teacher, folder, tmp_path, monkeypatch, labelling):
    def write_twice(page):
        page.label(24)
        assert not page.state()["background"]["can_finetune"]
        page.post("write", {})
        page.wait_for(lambda background: background["can_finetune"] and not background["writing"])
        page.post("finetune", {})
        page.wait_for(lambda background: not background["writing"])
        assert not page.state()["background"]["failures"]
        said = page.state()["background"]["classifier"]["finetuning"]
        assert "network" in said and "teacher" not in said and str(Path("runs/finetuned/report.html")) in said

    monkeypatch.chdir(tmp_path)
    result = json.loads(labelling(write_twice, teacher, folder, "--minutes", 0.002, "--json").stdout)
    assert result["model"] == str(Path("runs/finetuned")) and result["written"][-1] == "classifier-2.onnx"
    assert augwise.load(result["model"], classifier=result["written"][2]).classes and Path("classifier.onnx").exists()


def test_a_classifier_keeps_the_name_of_the_model_that_it_was_written_with(
    trained, folder, table, labelling, monkeypatch
):
    def run(background, verb, arguments):
        background.model = "later"
        background._embeddings["later"] = background._embeddings[trained.out]
        return dict.fromkeys(("out", "report", "classifier"), "file")

    def write(page):
        page.post("write", {})
        page.wait_for(lambda background: len(background["written"]) == 4)
        assert page.state()["background"]["classifier"]["model"] == trained.out

    monkeypatch.setattr("augwise.labelling.background.Background._run", run)
    result = labelling(write, trained.out, folder, "--labels", table)
    assert f"model is {trained.out}" in result.stdout and "later" not in result.stdout + result.stderr


def test_label_studio_gets_the_next_images_and_its_export_reads_back(trained, folder, table, tmp_path):
    known = [f"{name}/{number}.png" for name in ("reds", "blues") for number in range(5)]
    table.write_text("path,label\n" + "".join(f"{path},{path[:-6]}\n" for path in known))
    options = ("--labels", table, "--tasks", tmp_path / "tasks.json", "--count", 20, "--classes", "<greens>")
    assert cli_json("label", trained.out, folder, *options)["labelled"] == 10
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    paths = [task["data"]["path"] for task in tasks]
    assert len(set(paths) - set(known)) == 20
    assert [task["data"]["image"] for task in tasks] == [f"/data/local-files/?d={folder.name}/{p}" for p in paths]
    choices = ElementTree.parse(tmp_path / "tasks.xml").find("Choices")
    assert [choice.get("value") for choice in choices] == ["<greens>", "blues", "reds"]
    guesses = {task["data"]["path"]: each["result"][0] for task in tasks for each in task["predictions"]}
    assert {(guess["from_name"], guess["to_name"]) for guess in guesses.values()} == {("choice", "image")}
    assert {guess["value"]["choices"][0] for guess in guesses.values()} <= {"reds", "blues"}

    with (export := tmp_path / "export.csv").open("w", newline="") as file:
        extra = {"annotation_id": 7, "annotator": 1, "lead_time": 2.5}
        rows = [task["data"] | extra | {"id": n, "choice": paths[n].split("/")[0]} for n, task in enumerate(tasks)]
        writer = csv.DictWriter(file, sorted(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    options = ("--labels", export, "--tasks", tmp_path / "more.json")
    assert cli_json("label", trained.out, folder, *options)["labelled"] == 20
    assert len(json.loads((tmp_path / "more.json").read_text())) == 40
    images, _ = read(folder, labels=export)
    assert [images.target.name(images.ids.index(path)) for path in paths] == [path.split("/")[0] for path in paths]


def test_tasks_carry_a_preview_of_what_a_browser_cannot_show(table, tmp_path):
    images, tasks = noise_images(6, channels=5, dtype=np.uint16), tmp_path / "tasks.json"
    augwise.label(new_encoder(), images, table, classes=["a"], multilabel=True, tasks=tasks, quiet=True)
    assert [task["data"]["preview"][:11] for task in json.loads(tasks.read_text())] == ["data:image/"] * 6
    view = ElementTree.parse(tmp_path / "tasks.xml")
    assert (view.find("Image").get("value"), view.find("Choices").get("choice")) == ("$preview", "multiple")
    with pytest.raises(augwise.InputError, match="--overwrite"):
        augwise.label(new_encoder(), images, table, classes=["a"], tasks=tasks)
