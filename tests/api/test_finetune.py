import filecmp
import html
import signal
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from dots import rows_of, write_dots, write_table
from PIL import Image
from support import cli, cli_json, noise_images, refusal, snapshot, write_classes

import augwise
from augwise.finetuning import pipeline
from augwise.runs import finetuning as runs
from augwise.training.trainer import Trainer

MINUTES = 0.002
FLAGS = ["--minutes", MINUTES, "--ship", "both"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("images"), count=40)


@pytest.fixture(scope="module")
def tuned(images, teacher, tmp_path_factory):
    """Shared: do not change it."""
    return cli_json("finetune", teacher, images, "--out", tmp_path_factory.mktemp("tuned"), *FLAGS)


def interrupt(*_):
    raise KeyboardInterrupt


def test_the_run_says_what_it_holds_and_is_judged_on_labels_that_it_never_saw(tuned):
    assert (tuned["taught_labels"], tuned["held_out_labels"], tuned["pseudo_labels"]) == (96, 24, 0)
    assert tuned["candidates"].keys() == {"teacher", "student", "both"} and tuned["expected"]["accuracy"] > 0.8
    assert tuned["classifier"] == str(Path(tuned["out"], "classifier.safetensors"))
    page = html.unescape(Path(tuned["report"]).read_text())
    assert "the student and the teacher together" in page and tuned["policy"] in page


def test_a_later_fit_on_the_run_validates_on_the_held_out_labels_alone(tuned, images, tmp_path):
    result = augwise.predict(tuned["out"], images, tmp_path / "a.csv", robust="none", quiet=True)
    assert result.cross_validation.images == 24 and sum(result.expected.labels.values()) == 120


@pytest.mark.slow
def test_a_later_fit_remembers_the_answers_that_only_a_label_kept_from_the_student(images, teacher, tmp_path):
    given = {str(path.relative_to(images)): path.parent.name for path in sorted(images.glob("*/*"))[::5]}
    table = write_table(tmp_path / "few.csv", "label", given | {"blues/0.png": "reds"})
    run = augwise.finetune(teacher, images, tmp_path / "run", labels=table, minutes=MINUTES, ship="both", quiet=True)
    assert list(augwise.load(run.out).spec.foregone.values()) == [("blues",)]
    again = augwise.predict(run.out, images, tmp_path / "a.csv", labels=table, quiet=True)
    assert again.expected == run.expected and rows_of(tmp_path / "a.csv")["blues/0.png"]["label"] == "blues"
    assert again.part_weights is None


def test_too_little_to_learn_from_is_refused_before_anything_is_written(images, teacher, tmp_path):
    files = sorted(str(path.relative_to(images)) for path in images.glob("*/*"))
    few = write_table(tmp_path / "few.csv", "label", {name: name[0] for name in files[::12]})
    alike = write_table(tmp_path / "alike.csv", "label", dict.fromkeys(files[:30], "blue"))
    command = ["finetune", teacher, images, "--out", tmp_path / "run"]
    assert "has 10 labels, and finetune needs 20" in refusal(*command, "--labels", few)
    assert "one class, blue" in refusal(*command, "--labels", alike)
    assert "no labels to learn from" in refusal(*command, "--labels", "none")
    assert "Leave out one" in refusal(*command, "--student", "test_resnet", "--ship", "both")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "stage"), [(pipeline, "make_plan"), (Trainer, "learn"), (pipeline, "judge"), (runs, "summarise")]
)
def test_a_run_stopped_in_any_stage_resumes_to_the_same_files(
    owner, stage, tuned, images, teacher, tmp_path, monkeypatch, request
):
    # A background job inherits an ignored SIGINT.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    learn = Trainer.learn

    def stopping(trainer, batch, step):
        if step == 1:
            signal.raise_signal(signal.SIGINT)
        return learn(trainer, batch, step)

    assert tuned["plan"]["recipe"]["steps"] > 3
    with monkeypatch.context() as patch:
        patch.setattr(owner, stage, stopping if owner is Trainer else interrupt)
        stopped = cli("finetune", teacher, images, "--out", tmp_path, *FLAGS)
    assert stopped.exit_code == 130 and "--resume" in stopped.stderr
    augwise.finetune(teacher, images, tmp_path, resume=True, quiet=True)
    for name in ("student.safetensors", "encoder.safetensors"):
        assert filecmp.cmp(tmp_path / name, Path(tuned["out"], name), shallow=False)


@pytest.mark.slow
def test_a_finished_run_is_kept_and_can_ship_another_model_without_training(images, teacher, tmp_path, monkeypatch):
    command = ["finetune", teacher, images, "--out", tmp_path]
    first = cli_json(*command, *FLAGS)
    before = snapshot(tmp_path)
    assert "already holds a run" in refusal(*command)
    assert "--seed is 0 in the run, not 3" in refusal(*command, "--resume", "--seed", 3)
    assert "would delete the weights" in refusal("finetune", tmp_path, images, "--out", tmp_path, "--overwrite")
    assert cli_json(*command, "--resume") == first and snapshot(tmp_path) == before

    monkeypatch.setattr(Trainer, "learn", interrupt)
    assert cli_json(*command, "--resume", "--ship", "student")["megabytes"] < first["megabytes"]
    plain = cli_json(*command, "--resume", "--ship", "teacher")
    assert plain["expected"] == cli_json("predict", teacher, images, "--out", tmp_path / "a.csv")["expected"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"ship": "both"}, {"ship": "student"}, {"student": "test_resnet", "ship": "student"}]
)
def test_the_result_is_a_model_and_a_classifier_like_any_other(options, images, teacher, tmp_path):
    adapted = augwise.adapt(images, tmp_path / "adapted", from_=teacher, minutes=1e-4, labels="none", quiet=True)
    run = augwise.finetune(adapted.out, images, tmp_path / "run", minutes=MINUTES, quiet=True, **options)
    later = write_classes(tmp_path / "later", count=12, seed=1)
    applied = augwise.predict(
        run.out, later, tmp_path / "a.csv", fit=run.classifier, maps=tmp_path / "maps", quiet=True
    )
    assert applied.test.accuracy > 0.8 and not applied.drift.detected and len(list(tmp_path.glob("maps/*/*"))) == 36

    for path in later.glob("*/*"):
        Image.fromarray((0.5 * np.asarray(Image.open(path)) + (70, 90, 110)).astype(np.uint8)).save(path)
    assert augwise.predict(run.out, later, tmp_path / "b.csv", fit=run.classifier, quiet=True).drift.detected
    updated = augwise.predict(run.out, later, tmp_path / "c.csv", fit=run.classifier, update=True, quiet=True)
    assert updated.update.new_site and updated.expected.accuracy > 0.7

    exported = augwise.export(run.out, tmp_path / "a.onnx", classifier=run.classifier, input="floats", quiet=True)
    module, session = augwise.load(run.out, classifier=run.classifier), onnxruntime.InferenceSession(exported.out)
    views = torch.rand(4, 3, module.spec.size, module.spec.size)
    (probabilities,) = session.run(["probabilities"], {session.get_inputs()[0].name: views.numpy()})
    np.testing.assert_allclose(probabilities, module(views).detach(), atol=1e-3)
    assert module.spec.learnt and module.spec.learnt.encode() not in Path(exported.out).read_bytes()
    card, is_small = Path(exported.card).read_text(), "student" in options
    assert "It holds weights of" in card and ("resnet" in card) == ("its teacher, whose terms" in card) == is_small
    assert "Use --format onnx" in refusal("export", run.out, "--format", "timm", "--out", tmp_path / "timm")


@pytest.mark.slow
def test_a_number_is_learnt_and_its_teacher_never_sees_the_held_out_labels(teacher, tmp_path):
    counts = write_dots(tmp_path / "dots", count=160)
    table = write_table(tmp_path / "counts.csv", "dots", dict(list(counts.items())[:80]))
    run = augwise.finetune(
        teacher, tmp_path / "dots", tmp_path / "run", labels=table, task="number", minutes=MINUTES, ship="both"
    )
    assert run.task == "number" and 20 <= run.held_out_labels == 80 - run.taught_labels < 30 and run.pseudo_labels > 40
    augwise.predict(run.out, tmp_path / "dots", tmp_path / "a.csv", fit=run.classifier, quiet=True)
    assert run.plan.choices["zoom"].level in ("mild", "none")
    rows = rows_of(tmp_path / "a.csv")
    error = np.mean([abs(float(rows[name]["value"]) - count) for name, count in list(counts.items())[80:]])
    assert error < 5 and run.expected.error == pytest.approx(error, abs=1.5)


@pytest.mark.slow
def test_a_teacher_that_is_shipped_for_a_number_measures_as_in_predict(teacher, tmp_path):
    table = write_table(tmp_path / "counts.csv", "dots", write_dots(tmp_path / "dots"))
    options = {"labels": table, "task": "number", "quiet": True}
    run = augwise.finetune(teacher, tmp_path / "dots", tmp_path / "run", minutes=1e-4, ship="teacher", **options)
    assert run.expected == augwise.predict(teacher, tmp_path / "dots", tmp_path / "a.csv", **options).expected
    assert augwise.load(run.out, classifier=run.classifier).encoder.measures


@pytest.mark.slow
def test_findings_in_five_bands_are_learnt(teacher, tmp_path):
    present = np.random.default_rng(0).random((120, 2)) < 0.4
    pixels = noise_images(120, 16, 16, 5) // 2
    pixels[..., [0, 4]] += (100 * present[:, None, None]).astype(np.uint8)
    for index, image in enumerate(pixels):
        tifffile.imwrite(tmp_path / f"{index}.tif", image, photometric="minisblack", planarconfig="contig")
    cells = {f"{index}.tif": f"{int(first)},{int(last)}" for index, (first, last) in enumerate(present)}
    table = write_table(tmp_path / "findings.csv", "first,last", cells)
    adapted = augwise.adapt(tmp_path, tmp_path / ".adapted", from_=teacher, minutes=1e-3, labels="none", quiet=True)
    run = augwise.finetune(adapted.out, tmp_path, tmp_path / ".run", labels=table, minutes=MINUTES, ship="both")
    assert run.task == "multilabel" and run.expected.accuracy > 0.8 and augwise.load(run.out).spec.channels == 5
