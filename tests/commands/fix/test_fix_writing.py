"""`--write` edits only the user's own, writable files, and every write keeps a file's identity."""

import errno
import os
import sys

import pytest

import stablab
from stablab.cli import main
from stablab.storage import write_atomically

NAIVE = "import numpy as np\n\n\ndef gap(x):\n    return np.exp(x) - 1\n"
FIXED = NAIVE.replace("exp(x) - 1", "expm1(x)")
QUICK = {"dtype": "float32", "range": {"x": (-1, 1)}, "samples": 64, "budget": 600}
NOBODY = 65534

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def saved(path, text=NAIVE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def refusal(capsys, target):
    with pytest.raises(SystemExit) as stopped:
        main(["fix", target, "--dtype", "float32", "--write"])
    assert stopped.value.code == 2
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages", "pip-target"])
def test_a_function_from_an_installed_package_is_refused(folder, tmp_path, monkeypatch, capsys):
    installed = saved(tmp_path / folder / "vendored" / "__init__.py")
    if folder == "pip-target":
        saved(tmp_path / folder / "vendored-1.dist-info" / "RECORD", "vendored/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path / folder)
    mine = saved(tmp_path / "mine.py", "from vendored import gap\n")
    assert "installed package" in refusal(capsys, f"{mine}:gap")
    assert installed.read_text() == NAIVE
    sys.modules.pop("vendored", None)


def test_a_link_into_an_installed_package_is_refused(tmp_path, capsys):
    (link := tmp_path / "mine.py").symlink_to(saved(tmp_path / "site-packages" / "theirs.py"))
    assert "installed package" in refusal(capsys, f"{link}:gap")


def test_the_source_of_an_editable_install_is_edited(tmp_path):
    saved(tmp_path / "mine-1.dist-info" / "RECORD", "__editable__.mine-1.pth,,\n")
    file = saved(tmp_path / "src" / "mine.py")
    stablab.fix(f"{file}:gap", write=True, **QUICK)
    assert file.read_text() == FIXED


def test_a_read_only_file_is_refused_even_by_root(tmp_path, capsys):
    (file := saved(tmp_path / "mine.py")).chmod(0o444)
    assert "read-only" in refusal(capsys, f"{file}:gap")
    with pytest.raises(stablab.StablabError, match="read-only"):
        write_atomically(file, b"new")
    assert file.read_text() == NAIVE


def test_a_hard_link_stays_linked(tmp_path):
    os.link(file := saved(tmp_path / "mine.py"), other := tmp_path / "other.py")
    stablab.fix(f"{file}:gap", write=True, **QUICK)
    assert file.samefile(other)
    assert other.read_text() == FIXED


@as_root
def test_the_owner_group_and_mode_are_kept(tmp_path):
    os.chown(file := saved(tmp_path / "mine.py"), NOBODY, NOBODY - 1)
    file.chmod(0o640)
    stablab.fix(f"{file}:gap", write=True, **QUICK)
    found = file.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o7777) == (NOBODY, NOBODY - 1, 0o640)
    assert file.read_text() == FIXED


@as_root
def test_a_user_who_cannot_give_a_file_away_writes_it_in_place(tmp_path, monkeypatch):
    def not_permitted(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    os.chown(file := saved(tmp_path / "shared.json"), NOBODY, NOBODY)
    monkeypatch.setattr(os, "chown", not_permitted)
    write_atomically(file, b"new")
    assert (file.stat().st_uid, file.read_bytes()) == (NOBODY, b"new")
    assert os.listdir(tmp_path) == [file.name]


def test_a_failed_write_to_a_hard_link_restores_it(tmp_path, monkeypatch):
    def full_once(_):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left")

    os.link(file := saved(tmp_path / "result.json"), tmp_path / "copy.json")
    monkeypatch.setattr(os, "fsync", full_once)
    with pytest.raises(stablab.StablabError, match="No space left"):
        write_atomically(file, b"new")
    assert file.read_text() == NAIVE


def test_a_file_that_is_edited_during_the_search_is_kept(tmp_path):
    file = saved(tmp_path / "mine.py")

    def edit(done, what):
        file.write_text(NAIVE + "# edited\n")

    with pytest.raises(stablab.StablabError, match="changed while"):
        stablab.fix(f"{file}:gap", dtype="float32", samples=64, write=True, progress=edit)
    assert file.read_text() == NAIVE + "# edited\n"
