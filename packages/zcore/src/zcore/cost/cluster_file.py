"""The cluster file: TOML or JSON, in which every figure has a unit and every key but `version` may be left out."""

import json
import os
import tomllib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import msgspec

from zcore.cost.devices import Positive
from zcore.cost.quantities import BANDWIDTH, FREQUENCY, RATE, SIZE, TIME, Quantity
from zcore.errors import InputError, naming_file, nearest
from zcore.files import read_text, replace_file, unique_keys

CLUSTER_VERSION = 1


class ClusterFile(NamedTuple):
    """The contents of a file. Each mapping has the fields of Cluster, Device or Link that the file sets."""

    gpus: str | None = None
    cluster: Mapping[str, Any] = MappingProxyType({})
    device: Mapping[str, Any] = MappingProxyType({})
    link: Mapping[str, Any] = MappingProxyType({})


class _Key(NamedTuple):
    field: str
    form: Any
    """A Quantity, or the type of a value without a unit."""
    least: int = 0
    many: bool = False


_CLUSTER_KEYS = MappingProxyType({
    "per_node": _Key("per_node", Positive),
    "network": _Key("network_bytes_per_s", BANDWIDTH, least=1),
    "network_latency": _Key("network_latency_ns", TIME),
})  # fmt: skip
_DEVICE_KEYS = MappingProxyType({
    "name": _Key("name", Annotated[str, msgspec.Meta(min_length=1, max_length=80)]),
    "memory": _Key("memory_bytes", SIZE, least=1),
    "memory_bandwidth": _Key("memory_bytes_per_s", BANDWIDTH, least=1),
    "host_bandwidth": _Key("host_bytes_per_s", BANDWIDTH, least=1),
    "paging_bandwidth": _Key("paging_bytes_per_s", BANDWIDTH),
    "gemm_bf16": _Key("half_flops", RATE, least=1),
    "peak_bf16": _Key("peak_flops", RATE),
    "gemm_fp8": _Key("float8_flops", RATE),
    "gemm_fp32": _Key("single_flops", RATE, least=1),
    "attention_bf16": _Key("attention_flops", RATE, least=1),
    "attention_fp32": _Key("single_attention_flops", RATE, least=1),
    "attention_hopper": _Key("hopper_attention_flops", RATE),
    "cycles": _Key("cycles_per_s", FREQUENCY),
    "kernel": _Key("kernel_ns", TIME),
    "launch": _Key("launch_ns", TIME),
    "view": _Key("view_ns", TIME),
    "transfer_host": _Key("transfer_host_ns", TIME),
    "tensor_host": _Key("tensor_host_ns", TIME),
    "contention": _Key("contention", Annotated[float, msgspec.Meta(ge=0, le=1)]),
    "retry": _Key("retry_ns", TIME),
    "workspaces": _Key("workspace_bytes", SIZE, many=True),
    "ties_by_address": _Key("ties_by_address", bool),
    "context": _Key("context_bytes", SIZE),
    "communicator": _Key("communicator_bytes", SIZE),
})  # fmt: skip
_LINK_KEYS = MappingProxyType({
    "bandwidth": _Key("bytes_per_s", BANDWIDTH, least=1),
    "latency": _Key("latency_ns", TIME),
    "hop": _Key("hop_ns", TIME),
    "tensor": _Key("tensor_ns", TIME),
    "ramp": _Key("ramp_bytes", SIZE),
    "switch_sums": _Key("switch_sums", bool),
})  # fmt: skip
_TABLES = MappingProxyType({"": _CLUSTER_KEYS, "device.": _DEVICE_KEYS, "link.": _LINK_KEYS})


def read_cluster_file(path: str | os.PathLike[str]) -> ClusterFile:
    text = read_text(path)
    try:
        top = json.loads(text, object_pairs_hook=unique_keys) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not a cluster file in TOML or JSON: {error}. Figures with units go in quotes: memory = "80GiB"'
        ) from error
    with naming_file(path):
        _check_version(top.pop("version", None))
        gpus = top.pop("gpus", None)
        device, link = _read_table(top.pop("device", {}), "device."), _read_table(top.pop("link", {}), "link.")
        return ClusterFile(None if gpus is None else str(gpus), _read_table(top, ""), device, link)


def write_cluster_file(path: str | os.PathLike[str], described: ClusterFile) -> None:
    top = {"version": CLUSTER_VERSION, "gpus": described.gpus, **_spell(described.cluster, _CLUSTER_KEYS)}
    tables = {"device": _spell(described.device, _DEVICE_KEYS), "link": _spell(described.link, _LINK_KEYS)}
    if os.fspath(path).lower().endswith(".json"):
        text = json.dumps(top | tables, indent=2) + "\n"
    else:
        text = _toml_pairs(top) + "".join(f"\n[{name}]\n{_toml_pairs(table)}" for name, table in tables.items())
    replace_file(path, text.encode())


def _check_version(version: object) -> None:
    if version is None:
        raise InputError(f"a cluster file starts with its format version: add `version = {CLUSTER_VERSION}`")
    if version not in (CLUSTER_VERSION, str(CLUSTER_VERSION)):
        raise InputError(
            f"its format version is {version!r}, and this zeroplan reads cluster files of version {CLUSTER_VERSION}: "
            "upgrade zeroplan, or run `zrt calibrate` again"
        )


def _read_table(table: object, prefix: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f'{prefix[:-1]} is {table!r}, not a table of figures. Name the devices with gpus = "8xH100"')
    keys, figures = _TABLES[prefix], {}
    for name, value in table.items():
        if name not in keys:
            known = {"gpus": "gpus", "device": "device", "link": "link"}
            # A key in the wrong table is as likely as a misspelt one. This table's keys come last, so they win a tie.
            known |= {key: start + key for start in (*_TABLES, prefix) for key in _TABLES[start]}
            raise InputError(f"unknown key {prefix + name!r}: did you mean {known[nearest(name, known)]!r}?")
        figures[keys[name].field] = _read_value(value, keys[name], prefix + name)
    return figures


def _read_value(value: object, key: _Key, name: str) -> object:
    if not isinstance(key.form, Quantity):
        try:
            return msgspec.convert(value, key.form, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{name} is {value!r}: {error}") from error
    if key.many:
        return tuple(key.form.parse(item, name) for item in (value if isinstance(value, list) else [value]))
    return key.form.parse(value, name, key.least)


def _spell(figures: Mapping[str, Any], keys: Mapping[str, _Key]) -> dict[str, Any]:
    table = {}
    for name, key in keys.items():
        value = figures[key.field]
        if isinstance(key.form, Quantity):
            value = [key.form.format(item) for item in value] if key.many else key.form.format(value)
        table[name] = value
    return table


def _toml_pairs(table: Mapping[str, Any]) -> str:
    """Write a table's lines. TOML spells strings, numbers, booleans and lists as JSON does."""
    return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in table.items())
