"""The command, and its server's answers."""

import csv
import json
import logging
import signal
import socket
import threading
from urllib.request import Request, urlopen
from xml.etree import ElementTree

import numpy as np
import pytest
from support import cli, cli_json, new_encoder, noise_images, read, refusal, write_classes

import augwise
from augwise.labelling.session import Change


def test_the_command_serves_on_loopback_until_ctrl_c_and_others_take_its_table(trained, folder, table, tmp_path):
    def label_twelve(url):
        try:
            state = json.load(urlopen(url + "state"))["state"]
            for _ in range(12):
                item = state["queue"][0]
                change = item | {"labels": [item["path"].split("/")[0]], "was": None}
                body, headers = json.dumps({"changes": [change]}).encode(), {"Content-Type": "application/json"}
                state = json.load(urlopen(Request(f"{url}labels?table={state['table']}", body, headers)))["state"]
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def when_announced(record):
        threading.Thread(target=label_twelve, args=[record.getMessage()]).start()
        return True

    logging.getLogger("augwise.address").addFilter(when_announced)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = cli("label", trained.out, folder, "--labels", table, "--port", 0, "--no-browser")
    finally:
        signal.signal(signal.SIGINT, before)
        logging.getLogger("augwise.address").removeFilter(when_announced)
    assert result.exit_code == 0 and result.stdout.startswith("http://127.0.0.1:") and "12 of the 60" in result.stdout
    assert augwise.predict(trained.out, folder, tmp_path / "out.csv", labels=table, quiet=True).images == 60
    assert len(augwise.suggest(trained.out, folder, tmp_path / "next.csv", labels=table, count=5).suggested) == 5


def test_bad_options_are_refused_before_any_work(folder, table, tmp_path):
    command = ("label", "no-such-model", folder, "--labels")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(*command, table, "--port", taken.getsockname()[1])
    assert "ending in .csv" in refusal(*command, tmp_path / "labels.xlsx")
    assert "--classes" in refusal(*command, table, "--tasks", tmp_path / "tasks.json")
    table.write_text("item,price\npen,1.5\n")
    assert "labels no image" in refusal(*command, table)


def test_only_the_page_itself_is_answered_and_only_with_images(open_session, table):
    session, app = open_session()
    client, body = app.test_client(), {"changes": [{"path": "reds/0.png", "labels": ["a"], "was": None}]}
    address = f"/labels?table={session.key}"
    for headers in ({"Host": "example.test"}, {"Origin": "http://localhost:1"}, {"Sec-Fetch-Site": "same-site"}):
        answers = [client.post(address, json=body, headers=headers)]
        answers += [client.get(path, headers=headers) for path in ("/state", "/image?path=reds/0.png")]
        assert {answer.status_code for answer in answers} <= {400, 403}
    assert client.post(address, data=json.dumps(body)).status_code == 415
    assert client.post("/labels?table=another", json=body).status_code == 409
    assert client.post(address, json={"changes": 3}).status_code == 409
    assert not table.exists()
    assert client.post(address, json=body).json["state"]["labelled"] == 1
    for path in (f"/image?path={table}", "/image?path=reds/../reds/0.png", "/page/../server.py", "/labels.csv"):
        assert client.get(path).status_code == 404
    assert client.get("/image?path=reds/0.png").mimetype == "image/png"


def test_the_whole_folder_is_asked_for_once_except_its_test_split(open_session, tmp_path):
    write_classes(tmp_path / "images/train", count=8)
    write_classes(tmp_path / "images/test", count=2)
    (session, _), asked = open_session(tmp_path / "images"), []
    while queue := session.state()["queue"]:
        asked.append(item := queue[0])
        assert item["chosen_by"] != "random" or "guess" not in item
        session.label([Change(**item | {"labels": [item["path"].split("/")[1]], "was": None})])
        session.learn()
    assert len({item["path"] for item in asked}) == len(asked) == 24
    assert all(item["path"].startswith("train/") for item in asked)
    assert {"random"} < {item["chosen_by"] for item in asked}


def test_labelling_goes_on_when_the_classifier_fails(open_session, monkeypatch):
    session, _ = open_session()
    session.label([Change(path="reds/0.png", labels=["reds"], was=None)])
    monkeypatch.setattr("augwise.labelling.learner.Fit.of", lambda *_, **__: 1 / 0)
    with session.learning():
        state = session.state()
    assert len(state["queue"]) >= 3 and "division by zero" in state["notes"][0]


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
