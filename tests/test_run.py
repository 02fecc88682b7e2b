"""run.py on computers with different Pythons. Shell scripts mock them, so that nothing is installed."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(os.name == "nt", reason="The mocks are shell scripts.")


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def write_mock_python(path, version):
    """Write a mock interpreter that reports `version`, and copies itself to create a virtual environment."""
    venv_command = f'PATH={os.defpath}; mkdir -p "$3/bin"; cp "$0" "$3/bin/python"'
    return write_script(
        path, f'case "$2" in venv) {venv_command};; *version_info*) echo {version};; *) echo "$0";; esac'
    )


@pytest.fixture
def run_namespace(tmp_path, monkeypatch):
    """run.py's functions, in a clone that pins 3.14, started by 3.15."""
    shutil.copy(ROOT / "run.py", tmp_path)
    (tmp_path / ".python-version").write_text("3.14\n")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("executable", "_base_executable"):
        monkeypatch.setattr(sys, name, str(write_mock_python(tmp_path / "bin/python3", "3.15")))
    return runpy.run_path(tmp_path / "run.py")


@pytest.mark.parametrize(
    ("launcher", "launcher_script", "expected_version"),
    [
        ("python3.14", 'exec PYTHON "$@"', "3.14"),
        ("python3.14", '[ "$PYENV_VERSION" = 3.14 ] && exec PYTHON "$@"', "3.14"),
        ("py", '[ "$1" = -3.14 ] && shift && exec PYTHON "$@"', "3.14"),
        ("uv", "echo PYTHON", "3.14"),
        ("python3.14", "exit 127", "3.15"),
    ],
)
def test_pinned_python_is_used_if_available(run_namespace, tmp_path, launcher, launcher_script, expected_version):
    pinned_python = write_mock_python(tmp_path / "custom/python", "3.14")
    write_script(tmp_path / "bin" / launcher, launcher_script.replace("PYTHON", str(pinned_python)))
    run_namespace["create_environment"]()
    assert run_namespace["get_python_version"](tmp_path / ".venv/bin/python") == expected_version


def test_environment_of_another_version_is_replaced_once_the_pinned_python_exists(run_namespace, tmp_path):
    environment_python = write_mock_python(tmp_path / ".venv/bin/python", "3.15")
    run_namespace["create_environment"]()
    assert not list(tmp_path.glob(".venv-*"))
    write_mock_python(tmp_path / "bin/python3.14", "3.14")
    run_namespace["create_environment"]()
    assert [
        run_namespace["get_python_version"](path) for path in (environment_python, *tmp_path.glob(".venv-*/bin/python"))
    ] == ["3.14", "3.15"]


@pytest.mark.parametrize(("reply", "expected_call_count"), [("y", 2), ("", 0)])
def test_sudo_requires_confirmation(run_namespace, tmp_path, monkeypatch, reply, expected_call_count):
    write_script(tmp_path / "bin/apt-get", "echo Reading; echo Inst xvfb")
    write_script(tmp_path / "bin/sudo", f'echo "$@" >> {tmp_path / "calls"}')
    (tmp_path / "calls").touch()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    controller_descriptor, terminal_descriptor = os.openpty()
    with os.fdopen(controller_descriptor, "w") as keyboard, os.fdopen(terminal_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        print(reply, file=keyboard, flush=True)
        run_namespace["install_system_libraries"]()
    assert len((tmp_path / "calls").read_text().splitlines()) == expected_call_count
