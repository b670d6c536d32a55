"""How many causal and vision-language architectures of transformers are captured, each with a few layers."""

import pytest

from small_configs import CAUSAL, VISION_LANGUAGE, write_config
from zcore.capture.cache import load_graph
from zcore.capture.workload import Workload
from zcore.errors import InputError

LEAST_SHARE = 0.95


@pytest.mark.timeout(3600)
def test_nineteen_architectures_in_twenty_are_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROPLAN_CACHE", str(tmp_path / "cache"))
    captured, refused, unbuilt = [], [], []
    for kind, names in (*CAUSAL.items(), *VISION_LANGUAGE.items()):
        architecture = names if isinstance(names, str) else names[0]
        if (config := write_config(tmp_path, kind, architecture)) is None:
            unbuilt.append(architecture)
            continue
        try:
            load_graph(Workload(config, seq=128))
            captured.append(architecture)
        except InputError as error:
            refused.append(architecture)
            print(f"{architecture}: {error}")
    print(f"{len(captured)} captured and {len(refused)} refused. transformers cannot build {len(unbuilt)}: {unbuilt}")
    assert len(captured) >= LEAST_SHARE * (len(captured) + len(refused))
