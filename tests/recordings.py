"""Where runs on GPUs leave their figures. Commit the folder: `tests/xval` replays it on every machine."""

import re
from pathlib import Path

import pytest

from zcore.cost.devices import STAND_IN_PREFIX

RECORDINGS = Path(__file__).with_name("xval") / "recordings"
REHEARSALS = Path(__file__).parents[1] / "build" / "stand-in-recordings"
STEPS, KERNELS, CLUSTERS, LIBRARIES = "steps", "kernels", "clusters", "libraries"


def path_for(kind: str, gpu: str, name: str) -> Path:
    """Figures from the stand-in device go to a folder that git ignores, so they are never taken for a GPU's."""
    folder = (REHEARSALS if gpu.startswith(STAND_IN_PREFIX) else RECORDINGS) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (re.sub(r"[^\w.]+", "-", f"{gpu}-{name}").lower() + ".json")


def recorded(kind: str) -> list:
    """As the parameters of a test."""
    found = [pytest.param(path, id=path.stem) for path in sorted(RECORDINGS.glob(f"{kind}/*.json"))]
    return found or [pytest.param(None, id="none", marks=pytest.mark.skip(reason="no GPU run is recorded"))]
