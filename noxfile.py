"""Every task of the project. `./nox -l` lists them; arguments after `--` go to the tool that a session runs."""

import hashlib
import os
import shutil
import sys
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
OLDEST_TORCH = "2.11.0"
DEEPSPEED = "0.19.8"
LIBRARIES = ("bitsandbytes==0.51.0", "torchao==0.18.0")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
SPREAD = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
# The kit has to travel beside a checkout, within an upload limit of 64 MiB.
KIT_LIMIT_MIB = 48
NOT_IN_KIT = ("__pycache__", "recordings", "formats", "zsim", "validation")

nox.options.sessions = ["lint", "tests"]
# Sessions share environments, which nox's own do not, since PyTorch takes minutes and gigabytes to install.
nox.options.default_venv_backend = "none"


def environment(session: nox.Session, torch: str | None = None) -> Path:
    """The `bin` folder of an environment with the checkout installed, brought up to date if its build has changed."""
    home = ROOT / ".nox" / f"torch-{torch or 'pinned'}"
    built_from = [
        ROOT / "pyproject.toml",
        ROOT / "constraints.txt",
        *sorted(path for path in (ROOT / "native").rglob("*") if path.is_file()),
    ]
    modules = sorted(map(str, ROOT.glob("packages/**/*.py")))
    fingerprint = hashlib.sha256(b"".join(path.read_bytes() for path in built_from) + str(modules).encode()).hexdigest()
    stamp = home / "fingerprint"
    session.env["PATH"] = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    if not stamp.exists() or stamp.read_text() != fingerprint:
        session.log(f"Installing into {home}, which takes a few minutes the first time")
        pins = (ROOT / "constraints.txt").read_text().splitlines()
        pins = [f"torch=={torch}" if torch and pin.startswith("torch==") else pin for pin in pins if "==" in pin]
        session.run(sys.executable, "-m", "venv", home)
        session.run(home / "bin" / "pip", "install", *pins, "--editable", ".[test,lint]", silent=True)
        stamp.write_text(fingerprint)
    return home / "bin"


def deepspeed_site(session: nox.Session) -> str:
    """The folder that holds DeepSpeed, which is kept out of the environment because libraries act on finding it."""
    pip, peers = environment(session) / "pip", ROOT / ".nox" / f"deepspeed-{DEEPSPEED}"
    if not peers.exists():
        install = [pip, "install", "--target", peers, "--no-deps"]
        session.run(pip, "install", "pydantic", "psutil", "setuptools", "wheel", silent=True)
        session.run(*install, "--no-build-isolation", f"deepspeed=={DEEPSPEED}", env={"DS_BUILD_OPS": "0"}, silent=True)
        session.run(*install, "einops", "hjson", "msgpack", "ninja", "py-cpuinfo", silent=True)
    return str(peers)


@nox.session
def simulate(session: nox.Session) -> None:
    """Run zsim. Without arguments, compare the policies for Llama-3.1-8B on 8 H100s."""
    zsim = environment(session) / "zsim"
    arguments = session.posargs or ["compare", "llama-3.1-8b", "--gpus", "8xH100"]
    # nox would turn every failing status into 1, and zsim's 1 and 2 mean different things.
    os.chdir(session.invoked_from)
    os.execv(zsim, [zsim, *arguments])


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Those that need a GPU skip without one, and the session `stand-in` runs them."""
    # Processes that shared a GPU would spoil each other's measurements.
    spread = [] if shutil.which("nvidia-smi") else SPREAD
    session.run(environment(session) / "pytest", *(session.posargs or spread), env=ONE_THREAD)


@nox.session(name="stand-in")
def stand_in(session: nox.Session) -> None:
    """Run the GPU tests, and the training suites on NCCL ranks, on the stand-in device with its race checker."""
    session.run(environment(session) / "pytest", "--stand-in", *(session.posargs or SPREAD), env=ONE_THREAD)


@nox.session(name="dry-run")
def dry_run(session: nox.Session) -> None:
    """Dry-run a script under every system that is supported, DeepSpeed included."""
    tools = environment(session)
    variables = ONE_THREAD | {"DEEPSPEED_SITE": deepspeed_site(session)}
    chosen = ["tests/dry_run", "-m", "slow or not slow", *session.posargs]
    session.run(tools / "pytest", "--stand-in", *chosen, env=variables)


@nox.session(name="gpu-kit")
def gpu_kit(session: nox.Session) -> None:
    """Pack all that a real GPU must check into build/gpu-kit, for Python 3.12 or the version that is named."""
    python, pip, kit = (session.posargs or ["3.12"])[0], environment(session) / "pip", ROOT / "build" / "gpu-kit"
    shutil.rmtree(kit, ignore_errors=True)
    for folder in ("tests", "docs/examples", "native/include"):
        shutil.copytree(ROOT / folder, kit / folder, ignore=shutil.ignore_patterns(*NOT_IN_KIT))
    for file in ("pyproject.toml", "tests/gpu_kit/run.py"):
        shutil.copy(ROOT / file, kit)
    wheels = kit / "wheels"
    session.run(pip, "wheel", "--no-deps", "--wheel-dir", wheels, ".", env={"ZRT_CUDA": "ON"}, silent=True)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [name for name in project["dependencies"] if not name.startswith("torch")] + ["pytest", "pytest-timeout"]
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_17", "2014", "1")]
    download = [pip, "download", "--dest", wheels, "--only-binary=:all:", f"--python-version={python}", *platforms]
    session.run(*download, "--constraint", "constraints.txt", *wanted, silent=True)
    # These two depend on torch, which the machine has already.
    session.run(*download, "--no-deps", "accelerate", "peft", "psutil", silent=True)
    # A machine with PyTorch has NumPy, and one without a network downloads no model.
    for wheel in (*wheels.glob("numpy-*"), *wheels.glob("hf_xet-*")):
        wheel.unlink()

    size_mib = sum(path.stat().st_size for path in kit.rglob("*")) / 2**20
    if size_mib > KIT_LIMIT_MIB:
        session.error(f"The kit takes {size_mib:.0f} MiB, and must stay within {KIT_LIMIT_MIB} MiB to be carried")
    session.log(f"Copy {kit} ({size_mib:.0f} MiB) to the machine with the GPU, and run `python gpu-kit/run.py` there")


@nox.session(name="tests-oldest")
def tests_oldest(session: nox.Session) -> None:
    """Run the tests that touch PyTorch on the oldest version that is supported."""
    chosen = session.posargs or ["tests/zcore/capture", "tests/native", "tests/zrt", "tests/xval"]
    session.run(environment(session, OLDEST_TORCH) / "pytest", *chosen)


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run the native library's own tests under the address and thread sanitizers."""
    session.run(ROOT / "native" / "tests" / "run", *session.posargs)


@nox.session
def xval(session: nox.Session) -> None:
    """Show simulations beside real runs, on CPU ranks and then on the GPUs here or the stand-in device.

    `-- -k peers` compares only the policies for other systems with those systems, which needs the stand-in.
    """
    pytest = [environment(session) / "pytest", "tests/xval", "--capture=no", "--quiet", "-m", "slow or not slow"]
    # pytest's status is 5 if the arguments select no test, which may be so for one of the two runs.
    session.run(*pytest, "-m", "not gpu", *session.posargs, success_codes=[0, 5])
    device = "--cuda" if shutil.which("nvidia-smi") else "--stand-in"
    with_deepspeed = ONE_THREAD | {"DEEPSPEED_SITE": deepspeed_site(session)}
    session.run(*pytest, device, *session.posargs, env=with_deepspeed, success_codes=[0, 5])


@nox.session
def validate(session: nox.Session) -> None:
    """Simulate published GPU runs, and print each beside its measurement. `-- --write` updates docs/figures.md."""
    tools = environment(session)
    if not session.posargs:
        session.run(tools / "pytest", "--quiet", "tests/zsim/test_cases.py", "-m", "slow")
    session.run(tools / "python", "-m", "validation", *session.posargs, env={"PYTHONPATH": "tests"})


@nox.session
def libraries(session: nox.Session) -> None:
    """Compare with torchao and bitsandbytes, which are kept out of the environment as DeepSpeed is."""
    tools, site = environment(session), ROOT / ".nox" / "-".join(LIBRARIES)
    if not site.exists():
        session.run(tools / "pip", "install", "--target", site, "--no-deps", *LIBRARIES, silent=True)
    tests = ("tests/zrt/test_quantized.py", "tests/zrt/test_float8_gather.py")
    session.run(tools / "pytest", *tests, *session.posargs, env=ONE_THREAD | {"PYTHONPATH": str(site)})


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the speed and memory targets, each beside a peer in the same run. Use an idle machine."""
    tools, peers = environment(session), deepspeed_site(session)
    chosen = session.posargs or sorted(map(str, ROOT.glob("tests/benchmarks/test_*.py")))
    session.run(tools / "pytest", "--capture=no", "--quiet", *chosen, env={"DEEPSPEED_SITE": peers})
    if not session.posargs:
        variables = ONE_THREAD | {"DEEPSPEED_SITE": peers}
        session.run(tools / "pytest", "--stand-in", "--quiet", "tests/benchmarks/test_host_time.py", env=variables)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    tools = environment(session)
    session.run(tools / "ruff", "check", ".")
    session.run(tools / "ruff", "format", "--check", ".")
    session.run(tools / "mypy")
    session.run(tools / "lint-imports")
