"""Validates the files in deploy/ that no test can run."""

import os
import re
import shlex
import socket
import subprocess
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.local.config import LOCAL_CLUSTER_NODE_TYPE
from ray.autoscaler._private.local.node_provider import LocalNodeProvider
from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler
from ray.autoscaler._private.util import prepare_config, validate_config, with_envs
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE
from ray.scripts.scripts import start as ray_start

from pdray.cli.main import parse
from pdray.protocol.settings import make_settings

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/deploy.md").read_text().replace("\\\n", " ")


def read(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


def settings_from(text, folder):
    (folder / "pdray.yaml").write_text(text)
    return make_settings({}, folder / "pdray.yaml")


def assert_each_role_has_a_pool(settings, pools):
    for role in "prefill", "decode":
        assert dict(settings.demand(role).labels) == pools[role]["labels"]


@pytest.mark.parametrize("name", ["machines.yaml", "aws.yaml"])
def test_a_ray_up_file_passes_rays_validation_offline(name, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"it contacted {address}"))
    (config,) = read(f"ray/{name}")
    validate_config(prepare_config(config))
    with pytest.raises(jsonschema.ValidationError):
        validate_config(prepare_config(config | {"setup_command": []}))

    known = {flag for parameter in ray_start.params for flag in parameter.opts}
    for commands in config["head_start_ray_commands"], config["worker_start_ray_commands"]:
        assert set() < set(re.findall(r"--[\w-]+", commands[-1].partition("ray start")[2])) <= known

    (install,) = (shlex.split(command) for command in config["setup_commands"] if "ray[default]" in command)
    constraints = ROOT / config["file_mounts"][install[install.index("--constraint") + 1]]
    assert f"ray=={version('ray')}" in constraints.read_text().split()


def test_the_head_of_your_own_machines_runs_the_first_autoscaler():
    (config,) = read("ray/machines.yaml")
    *_, as_ray_up_runs_it = with_envs(config["head_start_ray_commands"], {"RAY_enable_autoscaler_v2": "1"})
    script = f"ray() {{ printenv RAY_enable_autoscaler_v2; }}; {as_ray_up_runs_it}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "0\n"


@pytest.mark.parametrize("count", [1, 2, 4])
def test_that_autoscaler_starts_every_listed_host_and_one_that_was_lost(count, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (config,) = read("ray/machines.yaml")
    workers = config["provider"]["worker_ips"] = [f"192.0.2.{2 + number}" for number in range(count)]
    config = prepare_config(config)
    provider = LocalNodeProvider(config["provider"], config["cluster_name"])
    scheduler = ResourceDemandScheduler(
        provider, config["available_node_types"], config["max_workers"], config["head_node_type"], upscaling_speed=1
    )

    def create(kind, count):
        provider.create_node({}, {TAG_RAY_NODE_KIND: kind, TAG_RAY_USER_NODE_TYPE: LOCAL_CLUSTER_NODE_TYPE}, count)

    def autoscale():
        running, no_demand = provider.non_terminated_nodes({}), ({}, [], {}, [], {}, [], NodeAvailabilitySummary({}))
        for count in scheduler.get_nodes_to_launch(running, *no_demand)[0].values():
            create("worker", count)
        return provider.non_terminated_nodes({TAG_RAY_NODE_KIND: "worker"})

    create("head", 1)
    assert autoscale() == workers
    provider.terminate_node(workers[0])
    assert autoscale() == workers


def test_gpu_hosts_get_an_rdma_device_and_may_lock_memory():
    (cloud,), (cluster,) = read("ray/aws.yaml"), read("kuberay/raycluster.yaml")
    (head,) = cloud["available_node_types"]["head"]["node_config"]["NetworkInterfaces"]
    for role in "prefill", "decode":
        (interface,) = cloud["available_node_types"][role]["node_config"]["NetworkInterfaces"]
        assert interface == head | {"InterfaceType": "efa"}
    assert "--memlock=unlimited" in cloud["worker_start_ray_commands"][-1]
    for group in cluster["spec"]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        assert any(resource.startswith("rdma/") for resource in container["resources"]["limits"])
        assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}, "runAsUser": 0}


def test_the_documented_settings_fit_the_cloud_file(tmp_path):
    settings = settings_from(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1], tmp_path)
    assert_each_role_has_a_pool(settings, read("ray/aws.yaml")[0]["available_node_types"])


def test_every_documented_command_parses():
    commands = re.findall(r"(?:^|  |')pdray ((?:check|serve|status|stop) [^'\n]*)", PAGE, re.MULTILINE)
    assert {parse(shlex.split(command)).command for command in commands} == {"check", "serve", "status", "stop"}


def test_the_manifests_agree_with_each_other_and_with_pdray(tmp_path):
    (cluster,), (config_map, service) = read("kuberay/raycluster.yaml"), read("kuberay/engine.yaml")
    spec, settings = cluster["spec"], settings_from(config_map["data"]["pdray.yaml"], tmp_path)
    head = spec["headGroupSpec"]["template"]["spec"]

    assert spec["rayVersion"] == version("ray")
    assert_each_role_has_a_pool(settings, {group["groupName"]: group for group in spec["workerGroupSpecs"]})
    assert service["spec"]["selector"]["ray.io/cluster"] == cluster["metadata"]["name"]
    assert [port["targetPort"] for port in service["spec"]["ports"]] == [settings.port]
    assert head["volumes"][0]["configMap"]["name"] == config_map["metadata"]["name"]
    assert f"--config {head['containers'][0]['volumeMounts'][0]['mountPath']}/pdray.yaml" in PAGE
    keys = {each["name"]: each["valueFrom"]["secretKeyRef"]["key"] for each in head["containers"][0]["env"]}
    assert keys == {"PDRAY_API_KEY": "api-key", "PDRAY_ADMIN_KEY": "admin-key"}
    assert all(f"--from-literal={key}=" in PAGE for key in keys.values())
    for group in spec["headGroupSpec"], *spec["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()


def forbid_unknown_fields(schema):
    """Kubernetes drops a misspelt field without a word."""
    for child in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(child, dict):
            forbid_unknown_fields(child)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayclusters.yaml in KUBERAY_CRD")
def test_the_ray_cluster_passes_kuberays_schema():
    definition = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_bytes())["spec"]
    schemas = {f"{definition['group']}/{each['name']}": each["schema"] for each in definition["versions"]}
    (cluster,) = read("kuberay/raycluster.yaml")
    schema = schemas[cluster["apiVersion"]]["openAPIV3Schema"]
    forbid_unknown_fields(schema)
    validator = jsonschema.Draft4Validator(schema)

    validator.validate(cluster)

    cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["livenessProbe"]["periodSecond"] = 1
    with pytest.raises(jsonschema.ValidationError, match="periodSecond"):
        validator.validate(cluster)
