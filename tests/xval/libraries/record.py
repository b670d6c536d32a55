"""Measures jobs on the GPU at hand, each in a process of its own, and keeps what PyTorch reports."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from recordings import LIBRARIES, path_for
from xval.libraries.train import READY

# This many jobs compile and warm up at once. Each takes under 16 GiB.
AT_ONCE = 5
LIMIT_S = 150


def record(jobs):
    """Write a recording for each of these jobs, and return the names of those that failed."""
    names, failed = list(jobs), []
    waves = [names[first : first + AT_ONCE] for first in range(0, len(names), AT_ONCE)]
    following = {name: _start(jobs[name]) for name in waves[0]}
    for wave in [*waves[1:], []]:
        # The next jobs import their libraries in the meantime.
        running, following = following, {name: _start(jobs[name]) for name in wave}
        with ThreadPoolExecutor(AT_ONCE) as threads:
            is_ready = list(threads.map(_warm_up, running.values()))
        for (name, process), ready in zip(running.items(), is_ready, strict=True):
            output = process.communicate("\n" * ready, timeout=LIMIT_S)[0]
            if process.returncode:
                failed.append(name)
                continue
            figures = {"version": 1, "name": name, **jobs[name], **json.loads(output.splitlines()[-1])}
            path_for(LIBRARIES, figures["device"], name).write_text(json.dumps(figures) + "\n")
    return failed


def _start(job):
    command = [sys.executable, Path(__file__).with_name("train.py"), json.dumps(job), "--take-turns"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _warm_up(process):
    limit = threading.Timer(LIMIT_S, process.kill)
    limit.start()
    print(file=process.stdin, flush=True)
    is_ready = any(READY in line for line in process.stdout)
    limit.cancel()
    return is_ready
