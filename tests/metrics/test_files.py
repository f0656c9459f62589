"""The dashboards, the Prometheus files and the page, against the catalogue and each other."""

import re
import runpy
import subprocess

import pytest
import yaml

from pdray.metrics.catalogue import METRICS
from tests.metrics.prometheus import DEPLOY, dashboards, panels_of, queries_of

PAGE = (DEPLOY.parent / "docs/metrics.md").read_text()


def read(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def metrics_in(text):
    return {re.sub("_(bucket|count|sum)$", "", name) for name in re.findall(r"\bpdray_\w+", text)}


@pytest.mark.programs("promtool")
@pytest.mark.parametrize("command", ["check config prometheus.yaml", "test rules alerts.test.yaml"])
def test_promtool_passes(command):
    run = subprocess.run(["promtool", *command.split()], cwd=DEPLOY / "prometheus", capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_each_alert_reads_real_metrics_is_seen_to_fire_and_clear_and_is_on_the_page():
    (group,) = read("prometheus/alerts.yaml")["groups"]
    names = {rule["alert"] for rule in group["rules"]}
    assert metrics_in(" ".join(rule["expr"] for rule in group["rules"])) <= METRICS.keys()
    stories = [test["alert_rule_test"] for test in read("prometheus/alerts.test.yaml")["tests"]]
    assert {story[0]["alertname"] for story in stories} == names == set(re.findall(r"`(Pdray\w+)`", PAGE))
    assert all([bool(check["exp_alerts"]) for check in story] == [False, True, False] for story in stories)


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # a format that older Grafanas cannot load
def test_the_committed_dashboards_are_what_the_generator_writes():
    generated = runpy.run_path(str(DEPLOY / "grafana/generate.py"))["dashboards"]()
    assert generated == {path.name: path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()}


def test_the_dashboards_cover_the_catalogue_and_every_panel_explains_itself():
    queries = " ".join(query for dashboard in dashboards() for query in queries_of(dashboard))
    assert metrics_in(queries) == METRICS.keys() - {"pdray_node_number"}
    for panel in (panel for dashboard in dashboards() for panel in panels_of(dashboard)):
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"


def test_compose_mounts_each_file_where_it_is_looked_for():
    prometheus, grafana = read("compose.yaml")["services"].values()

    def on_host(service, path):
        mounts = [volume.split(":")[:2] for volume in service["volumes"]]
        (found,) = [DEPLOY / path.replace(inner, outer, 1) for outer, inner in mounts if path.startswith(inner)]
        return found

    flags = dict(flag.split("=") for flag in prometheus["command"])
    scraping = read(on_host(prometheus, flags["--config.file"]))
    (source,) = read(on_host(grafana, "/etc/grafana/provisioning/datasources/prometheus.yaml"))["datasources"]
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]
    (provider,) = read(on_host(grafana, "/etc/grafana/provisioning/dashboards/pdray.yaml"))["providers"]
    home = on_host(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home in on_host(grafana, provider["options"]["path"]).iterdir()


def row_for(metric):
    values = dict.fromkeys(value for role in metric.roles or [None] for value in metric.values_for(role))
    label = f"`{metric.label}`: {', '.join(values)}" if metric.label else ""
    nodes = "all" if len(metric.roles) > 1 else "".join(metric.roles)
    return f"| `{metric.name}` | {metric.kind} | {nodes} | {label} | {metric.help} |".replace("|  ", "| ")


def test_the_page_lists_exactly_the_catalogue():
    assert sorted(re.findall(r"^\| `pdray_.*", PAGE, re.MULTILINE)) == sorted(map(row_for, METRICS.values()))
    assert metrics_in(PAGE) == METRICS.keys()
