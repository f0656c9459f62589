"""Spans of versions as replies give them. Left as they are, they would be written as lists."""

from typing import Any

from pdray.protocol.results import KVVersions, VersionSpan


def spans_json(spans: list[VersionSpan]) -> list[dict[str, Any]]:
    return [span._asdict() for span in spans]


def kv_versions_json(entries: list[KVVersions]) -> list[dict[str, Any]]:
    return [{"first_token": first_token, "spans": spans_json(spans)} for first_token, spans in entries]
