"""Installs the committed Keel as users do, each way in a clean environment outside the checkout, and runs the demo.

The ways are a wheel that is built from the sdist, and pip on the git repository. Given the path of a wheel, it checks
only that one. A wheel is installed and run with no compiler on the PATH.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LEAST_ACCURACY = 97.0


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, **options)


def build_wheel(source, folder):
    start = time.perf_counter()
    # By default, build makes the sdist and then the wheel from it.
    run(sys.executable, "-m", "build", "--outdir", folder, source, stdout=subprocess.DEVNULL)
    print(f"Built the sdist and the wheel in {time.perf_counter() - start:.0f} s.")
    return next(folder.glob("*.whl"))


def inspect(wheel):
    # The build's own folders are temporary ones.
    private = [os.fsencode(path) for path in (ROOT, Path.home() / ".cache", sys.prefix)]
    private += [os.fsencode(tempfile.gettempdir()) + name for name in (b"/build-", b"/tmp", b"/keel-packages-")]
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        for wanted in ("jax_keel/py.typed", "jax_keel/_native.pyi", "/LICENSE", "/NOTICE"):
            if not any(name.endswith(wanted) for name in names):
                sys.exit(f"The wheel lacks {wanted}.")
        for name in names:
            contents = archive.read(name)
            if found := [text for text in (*private, b"-march=native") if text in contents]:
                sys.exit(f"The wheel's {name} mentions {found}.")


def run_demo(requirement, source, folder):
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "JAX_"))}
    install = [python, "-m", "pip", "install", "-q", "--no-compile"]
    if requirement.endswith(".whl"):
        variables["PATH"] = str(python.parent)
        install += ["--only-binary", ":all:"]
    run(*install, requirement, env=variables)
    # Older pips refuse `name[extra] @ git+file:///path`. This keeps the installed Keel and adds the demo's libraries.
    run(*install, "jax-keel[examples]", env=variables)
    variables.update(JAX_KEEL_FALLBACK="error", JAX_KEEL_CACHE_DIR=str(folder / "cache"), TQDM_DISABLE="1")
    output = run(python, source / "examples" / "train_digits.py", env=variables, cwd=folder, stdout=subprocess.PIPE)
    print(f"From {requirement}:\n{output.stdout}")
    if float(re.search(r"accuracy: ([\d.]+)%", output.stdout)[1]) < LEAST_ACCURACY:
        sys.exit(f"The accuracy is under {LEAST_ACCURACY}%.")


def main():
    with tempfile.TemporaryDirectory(prefix="keel-packages-") as name:
        folder = Path(name)
        if sys.argv[1:]:
            inspect(wheel := Path(sys.argv[1]).resolve())
            return run_demo(wheel.as_uri(), ROOT, folder / "from-wheel")
        source = folder / "source"
        run("git", "clone", "-q", ROOT, source)
        wheel = build_wheel(source, folder / "dist")
        inspect(wheel)
        run_demo(wheel.as_uri(), source, folder / "from-wheel")
        run_demo(f"git+{source.as_uri()}", source, folder / "from-git")


if __name__ == "__main__":
    main()
