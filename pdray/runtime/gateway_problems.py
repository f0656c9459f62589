"""What keeps a gateway from serving. It is left with Ray's head, as the controller knows nothing of gateways."""

from pdray.protocol.deployment import Deployment, gateway_parts
from pdray.runtime.directory import load, store


def set_gateway_problem(engine: str, part: str, problem: str | None) -> None:
    store(engine, f"{part}/problem", f"{part}: {problem}" if problem else "")


def gateway_problems(deployment: Deployment) -> list[str]:
    parts = gateway_parts(deployment.settings) if deployment.url else []
    return [problem for part in parts if (problem := load(deployment.name, f"{part}/problem", str))]
