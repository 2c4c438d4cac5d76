"""The servers that an engine holds, as their containers tell."""

import json
import re
from dataclasses import dataclass
from typing import Any

from toolkit.containers.daemon import Daemon, explained
from toolkit.containers.description import BUNDLE_LABEL, SETTINGS_LABEL, Network
from toolkit.containers.run import OWNER
from toolkit.schema import validate
from toolkit.settings import Settings


@dataclass(frozen=True)
class Server:
    facts: dict[str, Any]
    """What `docker inspect` shows."""

    @property
    def id(self) -> str:
        return str(self.facts["Id"])

    @property
    def name(self) -> str:
        return str(self.facts["Name"]).removeprefix("/")

    @property
    def labels(self) -> dict[str, str]:
        return self.facts["Config"].get("Labels") or {}

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (text.partition("=") for text in self.facts["Config"]["Env"])}

    @property
    def running(self) -> bool:
        """Or about to be restarted."""
        return bool(self.facts["State"]["Running"])

    @property
    def ours(self) -> bool:
        """Started by `toolkit`, as opposed to Compose or a typed command."""
        return OWNER in self.labels

    @property
    def bundle(self) -> str | None:
        """Earlier releases set no label, but mounted the model from the bundle's folder in the store."""
        sources = " ".join(mount["Source"] for mount in self.facts["Mounts"] if mount["Destination"] == "/model")
        mounted = re.search(r"/releases/([0-9a-f]{12})/model$", sources)
        return self.labels.get(BUNDLE_LABEL) or (mounted[1] if mounted else None)

    @property
    def port(self) -> int:
        return int(self.variables["TOOLKIT_PORT"])

    @property
    def host(self) -> str:
        return str(self._published[0]["HostIp"] or "0.0.0.0") if self._published else self.variables["TOOLKIT_HOST"]

    @property
    def api_key(self) -> str | None:
        return self.variables.get("TOOLKIT_API_KEY") or None

    @property
    def network(self) -> Network:
        return "bridge" if self._published else "host"

    @property
    def _published(self) -> list[dict[str, str]]:
        return (self.facts["HostConfig"].get("PortBindings") or {}).get(f"{self.port}/tcp") or []

    def chosen_settings(self) -> Settings:
        """What was set over its bundle, and its key. Of a container that does not say, only the address is known."""
        text = self.labels.get(SETTINGS_LABEL)
        values = json.loads(text) if text else {"host": self.host, "port": self.port}
        if self.api_key:
            values["api_key"] = self.api_key
        return validate(Settings, values, f"The container {self.name}")


def list_servers(daemon: Daemon) -> list[Server]:
    """Stopped ones too."""
    with explained("Cannot list the containers"):
        listed = daemon.api.containers(all=True)
    ids = [each["Id"] for each in listed if {OWNER, BUNDLE_LABEL} & (each.get("Labels") or {}).keys()]
    found = (daemon.inspect("container", each) for each in ids)
    return sorted((Server(facts) for facts in found if facts), key=lambda server: server.name)
