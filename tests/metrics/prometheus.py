"""A real Prometheus, and the reading of what it scrapes."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.engines import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"


class Scrape(dict):
    """Each series' value, by its name and labels."""

    def __init__(self, text):
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        super().__init__({(name, frozenset(labels.items())): value for name, labels, value, *_ in samples})

    def total(self, name, **labels):
        values = [value for (own, held), value in self.items() if own == f"pdray_{name}" and held >= labels.items()]
        assert values, f"there is no series of {name} with {labels}"
        return sum(values)

    def fallen_since(self, earlier):
        counts = [series for series in earlier if series[0].endswith(("_total", "_bucket", "_count", "_sum"))]
        return [series for series in counts if self[series] < earlier[series]]


class Prometheus:
    def __init__(self, client):
        self._client = client

    def get(self, path, **parameters):
        reply = self._client.get(f"/api/v1/{path}", params=parameters)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def history(self, query, start, end):
        result = self.get("query_range", query=query, start=start, end=end, step=0.5)["result"]
        return [float(value) for series in result for _, value in series["values"]]


@contextlib.contextmanager
def prometheus_scraping(url, folder):
    """With the shipped configuration, but for its target and its pace."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [urlsplit(url).netloc]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    with (
        subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", timeout=60) as client,
    ):

        def is_ready():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return client.get("/-/ready").status_code == 200

        try:
            wait_until(is_ready)
            yield Prometheus(client)
        finally:
            process.kill()


def dashboards():
    return [json.loads(path.read_text()) for path in sorted((DEPLOY / "grafana/dashboards").glob("*.json"))]


def panels_of(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def queries_of(dashboard):
    targets = [target for panel in panels_of(dashboard) for target in panel["targets"]]
    return [query["expr"] for query in targets + dashboard["annotations"]["list"]]
