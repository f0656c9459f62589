"""What a launch refuses once its nodes are placed."""

import pytest
import ray

import pdray
from pdray.launcher.supervisor import Supervisor


def test_auto_does_not_leave_nodes_on_the_cpus_of_gpu_hosts_that_joined_for_them(shared_ray, checkpoints, monkeypatch):
    def add_nodes_on_new_hosts(supervisor, roles, device, gpus):
        assert device == "cpu"
        resources["GPU"] = 4
        return {}, []

    resources = {"CPU": 2}
    monkeypatch.setattr(ray, "cluster_resources", lambda: resources)
    monkeypatch.setattr(Supervisor, "add_nodes", add_nodes_on_new_hosts)
    with pytest.raises(pdray.LaunchError, match="GPUs have joined since; launch again with device set to cuda or cpu"):
        pdray.launch(checkpoints[0].folder)
