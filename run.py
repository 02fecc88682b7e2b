#!/usr/bin/env python3
"""Creates a virtual environment in .venv, then runs the sample or the tests. Uses only the standard library.

python run.py                 track the sample: in napari, or without a display into sample-results/
python run.py test [ARGS]     the tests; ARGS go to pytest
python run.py lint            ruff, mypy and the import contract
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
PINNED_VERSION = (ROOT / ".python-version").read_text().strip()
"""The newest Python version for which every dependency has a wheel."""
LATEST_VERSION = "3.15"
DEBIAN_PACKAGES = """
    xvfb xauth libgl1 libgl1-mesa-dri libglx-mesa0 libegl1 libdbus-1-3 libfontconfig1 libglib2.0-0 libxkbcommon-x11-0
    libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0 libxcb-xinerama0 libxcb-image0 libxcb-render-util0
"""


def run_command(*command, **options):
    """Run `command`, and exit with its status if that is not 0."""
    if exit_status := subprocess.call([str(part) for part in command], **options):
        sys.exit(exit_status)


def capture_output(*command, **variables):
    """Return the stripped stdout of `command`, or "" if it is missing or fails. `variables` extend `os.environ`."""
    program = shutil.which(str(command[0]))
    environment = dict(os.environ, PYTHONIOENCODING="utf-8", **variables)
    try:
        process = subprocess.run(
            [program or str(command[0]), *command[1:]], env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return ""
    return "" if process.returncode else process.stdout.decode(errors="replace").strip()


def get_python_version(python):
    """Return the "major.minor" version of the interpreter `python`, or "" if it does not run."""
    return capture_output(python, "-c", "import sys; print(*sys.version_info[:2], sep='.')")


def is_supported_version(version):
    return bool(version) and [*map(int, version.split("."))] >= [*map(int, PINNED_VERSION.split("."))]


def find_python(version):
    """Return the path of Python `version`, or None. Searches PATH, the Windows launcher, pyenv and uv."""

    def iterate_launchers():
        yield [sys.executable]
        for directory in os.get_exec_path():
            yield [Path(directory, f"python{version}")]
        yield from (["py", f"-{version}"], ["pyenv", "exec", "python"], ["python3"], ["python"])
        yield [capture_output("uv", "python", "find", "--system", "--no-python-downloads", version)]

    # Debian's Python can lack ensurepip. In a virtual environment, `_base_executable` is the base interpreter.
    probe_script = "import ensurepip, sys; print(sys._base_executable)"
    for launcher in iterate_launchers():
        # A pyenv shim runs only the selected version.
        python = capture_output(*launcher, "-c", probe_script, PYENV_VERSION=version)
        if python and get_python_version(python) == version:
            return python
    return None


def create_environment():
    """Create .venv, with the pinned Python version if that is installed.

    An environment of another version is renamed, not deleted, since the user may have installed packages in it.
    """
    existing_version = get_python_version(BIN_DIRECTORY / "python")
    if existing_version == PINNED_VERSION:
        return
    python = find_python(PINNED_VERSION)
    if python is None:
        if is_supported_version(existing_version):
            return
        python = (
            sys._base_executable
            if is_supported_version(get_python_version(sys.executable))
            else find_python(LATEST_VERSION)
        )
        if python is None:
            sys.exit(
                f"Spinetrace needs Python {PINNED_VERSION} or newer. Install {PINNED_VERSION}, and run this again."
            )
        print(f"Python {PINNED_VERSION} was not found. Without it, some libraries need a compiler and several minutes.")
    if VENV_DIRECTORY.exists():
        backup_directory = ROOT / time.strftime(".venv-old-%Y%m%d-%H%M%S")
        try:
            VENV_DIRECTORY.rename(backup_directory)
        except OSError:
            sys.exit(f"{VENV_DIRECTORY} has another Python version and is in use. Stop its processes, or delete it.")
        print(f"Renamed .venv, which has another Python version, to {backup_directory.name}. Delete it if unneeded.")
    run_command(python, "-m", "venv", VENV_DIRECTORY)


def install(extras):
    """Install the project with `extras`, such as "[dev]", unless the stamp file matches pyproject.toml and `ROOT`."""
    create_environment()
    stamp_path = VENV_DIRECTORY / f"installed{extras}"
    expected_digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if stamp_path.exists() and stamp_path.read_text() == expected_digest:
        return
    print(f"Installing into {VENV_DIRECTORY}. This takes a minute or two.", flush=True)
    if not shutil.which("pip", path=BIN_DIRECTORY):  # an environment created by uv has no pip
        run_command(BIN_DIRECTORY / "python", "-m", "ensurepip", "--default-pip", stdout=subprocess.DEVNULL)
    options = "--quiet", "--disable-pip-version-check", "--prefer-binary"
    run_command(BIN_DIRECTORY / "python", "-m", "pip", "install", *options, "-e", f".{extras}", cwd=ROOT)
    stamp_path.write_text(expected_digest)


def install_system_libraries():
    """Install Xvfb and Qt's shared libraries, on distributions that have apt-get."""
    if not shutil.which("apt-get"):
        return
    install_command = ["apt-get", "install", "--no-upgrade", "--no-install-recommends", *DEBIAN_PACKAGES.split()]
    simulation_output = capture_output(*install_command, "--simulate")
    if simulation_output and "\nInst " not in simulation_output:
        return
    print(f"The window and its tests need system libraries:\n    sudo {shlex.join(install_command)}", flush=True)
    sudo_prefix = []
    if os.geteuid():
        is_interactive = sys.stdin.isatty()
        sudo_prefix = ["sudo"] if is_interactive else ["sudo", "-n"]  # -n never prompts for a password
        if not shutil.which("sudo") or not (
            request_confirmation("Run that now?") if is_interactive else capture_output(*sudo_prefix, "id")
        ):
            print("Continuing without the system libraries. The window may not open.", flush=True)
            return
    run_command(*sudo_prefix, "apt-get", "update", "-qq")
    run_command(
        *sudo_prefix, "env", "DEBIAN_FRONTEND=noninteractive", *install_command, "-y", "-qq", stdout=subprocess.DEVNULL
    )


def request_confirmation(prompt):
    """Print `prompt`, and return whether the user enters y or yes."""
    print(f"{prompt} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def main(task="demo", *arguments):
    if task == "demo":
        has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if has_display:
            install_system_libraries()
        install("[all]" if has_display else "")
        print("Tracking the sample. The first run compiles for about half a minute.", flush=True)
        run_command(BIN_DIRECTORY / "spinetrace", "demo", *arguments)
    elif task == "test":
        install_system_libraries()
        install("[dev]")
        xvfb_prefix = ["xvfb-run", "-a", "-s", "-screen 0 1400x900x24"] if shutil.which("xvfb-run") else []
        pytest_options = "-n", "auto", "--maxprocesses", "4"
        run_command(*xvfb_prefix, BIN_DIRECTORY / "python", "-m", "pytest", *pytest_options, *arguments, cwd=ROOT)
    elif task == "lint":
        install("[dev]")
        for program, *options in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
            run_command(BIN_DIRECTORY / program, *options, cwd=ROOT)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
