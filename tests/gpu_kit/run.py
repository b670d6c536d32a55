"""Runs every check that needs a real GPU, on a machine with PyTorch and no network: `python run.py [FOLDER]`.

The most valuable checks come first, a failure does not stop the rest, and the whole run ends within nine minutes.
The last checks do not fit in that time, so ask for them in a second run, with `--only libraries`.
FOLDER gets summary.txt, log.txt and recordings.tar.gz. Unpack the last in the root of a checkout, and commit it.
`--stand-in` rehearses the same checks without a GPU and without the time limits, and leaves no recordings.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

KIT = Path(__file__).resolve().parent
RECORDINGS = Path("tests/xval/recordings")
TOTAL_S = 525


class Check(NamedTuple):
    name: str
    limit_s: int
    """A check that hangs is stopped after this long, so that it cannot take the time of those after it."""
    arguments: tuple[str, ...]


CHECKS = (
    Check("the native library", 80, ("tests/native",)),
    Check("gradients and the steady step", 90, ("tests/xval/test_steady_step.py", "tests/xval/test_one_gpu.py")),
    Check("the 8B model's memory", 100, ("tests/xval/test_memory.py", "-k", "8b")),
    Check("speed beside FSDP2", 100, ("tests/benchmarks/test_runtime.py",)),
    Check("the least budget", 130, ("tests/xval/test_budget.py",)),
    Check("calibration", 70, ("tests/xval/test_calibration.py",)),
    Check("the kernels' bandwidth", 50, ("tests/benchmarks/test_kernels.py",)),
    Check("attention kernels and recomputed dropout", 40, ("tests/zcore/capture",)),
    Check("small models' memory", 150, ("tests/xval/test_memory.py", "-k", "not 8b")),
    Check("float8 and QLoRA under zrt", 150, ("tests/xval/test_quantized.py",)),
    Check(
        "the suites, on as many GPUs as there are",
        300,
        ("tests/zrt", "tests/xval/test_pool.py", "tests/xval/test_publish.py"),
    ),
    *(
        Check(f"libraries, {group}", 400, ("tests/xval/test_libraries.py", "-m", "gpu", "-k", group, "--capture=no"))
        for group in ("held-out", "studied")
    ),
)


def install() -> dict[str, str]:
    """Unpack the wheels, which needs no pip, and return an environment that finds them."""
    site = KIT / "site"
    for wheel in sorted(KIT.glob("wheels/*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return {**os.environ, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def run(command: list[str], environment: dict[str, str], limit_s: float | None, log: IO[str]) -> str:
    process = subprocess.Popen(command, cwd=KIT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return "passed" if process.wait(limit_s) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "STOPPED"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=KIT / "results")
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--only", action="append", help="Run the checks whose names contain this. It may be repeated.")
    options = parser.parse_args()
    deadline, environment, outcomes = time.monotonic() + TOTAL_S, install(), []
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not options.stand_in and subprocess.run(probe, check=False).returncode:
        sys.exit("This Python has no PyTorch that sees a GPU. To rehearse without one, pass --stand-in.")
    options.folder.mkdir(parents=True, exist_ok=True)
    pytest = [sys.executable, "-m", "pytest", "--stand-in" if options.stand_in else "--cuda", "--verbose", "--tb=short"]
    with (options.folder / "log.txt").open("w") as log, (options.folder / "summary.txt").open("w") as summary:
        for check in (each for each in CHECKS if any(part in each.name for part in options.only or [""])):
            start, before = time.monotonic(), Path(log.name).stat().st_size
            limit_s = None if options.stand_in else min(check.limit_s, deadline - start)
            has_time = limit_s is None or limit_s > 0
            outcomes.append(run([*pytest, *check.arguments], environment, limit_s, log) if has_time else "NOT RUN")
            last = Path(log.name).read_bytes()[before:].decode(errors="replace").strip().rpartition("\n")[2].strip("= ")
            for stream in (sys.stdout, summary):
                print(
                    f"{outcomes[-1]:8}{time.monotonic() - start:4.0f} s  {check.name}: {last}", file=stream, flush=True
                )
            # The archive is written after each check, so a run that is cut short still leaves what it has.
            if (KIT / RECORDINGS).exists():
                with tarfile.open(options.folder / "recordings.tar.gz", "w:gz") as archive:
                    archive.add(KIT / RECORDINGS, RECORDINGS)
    return int(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
