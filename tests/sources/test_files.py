"""Archives that are not whole, or whose names are not marked, and what the cache keeps of them."""

import shutil
import tarfile
import zipfile

import pytest
from support import read, save_image

import augwise
from augwise.errors import InputError
from augwise.sources.files import list_archive


def damage(path):
    return {notice for folder in list_archive(path) for notice in folder.damage}


@pytest.fixture
def tar(folder, tmp_path):
    shutil.make_archive(tmp_path / "a", "tar", folder)
    return tmp_path / "a.tar"


@pytest.mark.parametrize("harm", ["zeros", "hole", "cut", "cut in a header", "zeros in a header", "cut in a file"])
def test_a_tar_that_is_not_whole_says_so(tar, harm):
    assert not damage(tar)
    content = tar.read_bytes()
    with tarfile.open(tar) as archive:
        middle = archive.getmembers()[30].offset
    tails = {
        "zeros": bytes(len(content) - middle),
        "hole": bytes(4096) + content[middle + 4096 :],
        "cut": b"",
        "cut in a header": content[middle : middle + 100],
        "zeros in a header": content[middle : middle + 1024] + bytes(len(content) - middle),
        "cut in a file": content[middle : middle + 2000],
    }
    tar.write_bytes(content[:middle] + tails[harm])
    (notice,) = damage(tar)
    assert "cut short" in notice


def test_a_tar_of_zeros_is_refused(tar):
    tar.write_bytes(bytes(50_000))
    with pytest.raises(InputError, match="download it again"):
        list_archive(tar)


@pytest.mark.parametrize(("name", "encoding"), [("Größe", "cp437"), ("Größe", "utf-8"), ("猫", "utf-8")])
def test_names_in_a_zip_that_are_not_marked(tmp_path, name, encoding):
    raw = name.encode(encoding)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for index in range(2):
            archive.writestr("X" * len(raw) + f"/{index}.png", b"")
    path.write_bytes(path.read_bytes().replace(b"X" * len(raw), raw))
    assert [(folder.levels, folder.names) for folder in list_archive(path)] == [((name,), ["0.png", "1.png"])]


def test_copies_go_when_their_source_does(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("AUGWISE_CACHE", str(tmp_path / "cache"))
    shutil.make_archive(tmp_path / "a", "gztar", folder)
    save_image(tmp_path / "kept/a.png")
    read(tmp_path / "kept", read="pages=max")
    read(tmp_path / "a.tar.gz")
    assert len(augwise.cache().entries) == 3
    (tmp_path / "a.tar.gz").unlink()
    read(folder)
    assert not list((tmp_path / "cache").rglob("*.tar"))
    assert {entry.source for entry in augwise.cache().entries} == {str(folder), f"{tmp_path / 'kept'} (pages=max)"}
