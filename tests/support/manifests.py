"""The files in deploy/, and what a container of theirs would be given."""

import re

import yaml

from tests.support.graphs import ROOT

SECRETS = {"shapeserve-keys": {"api-key": "the-api-key", "admin-key": "the-admin-key"}}
DOCUMENTS = [
    document
    for file in sorted((ROOT / "deploy").glob("*.yaml"))
    for document in yaml.safe_load_all(file.read_text())
]


def manifest(kind):
    [found] = [document for document in DOCUMENTS if document["kind"] == kind]
    return found


def variables(container):
    def value(variable):
        if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
            return SECRETS[secret["name"]][secret["key"]]
        return variable["value"]

    return {variable["name"]: value(variable) for variable in container.get("env", [])}


def rooted(text, root):
    """With each path of a volume moved under `root`, which stands for the container's /."""
    return re.sub(r"(?<![\w/])/(mnt/models|models|state)\b", rf"{root}/\1", text)


def bearer(key):
    return {"authorization": f"Bearer {SECRETS['shapeserve-keys'][key]}"}
