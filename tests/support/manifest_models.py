"""Check manifests against the `kubernetes` and `kserve` models, in the environment that has them.

Reads a JSON list of `[class name, document]`, and prints what is wrong with each, or null.
The clients' own readers drop unknown keys or take Python's spellings, so this walks the types.
"""

import json
import re
import sys

import kserve.models
import kubernetes.client

PLAIN = {"str": str, "int": int, "bool": bool, "float": float}


def read(kind, value, place):
    if kind == "object":
        return value
    if kind in PLAIN:
        return expect(PLAIN[kind], value, place)
    if item := re.fullmatch(r"list\[(.*)\]", kind, re.IGNORECASE):
        items = enumerate(expect(list, value, place))
        return [read(item[1], each, f"{place}[{at}]") for at, each in items]
    if item := re.fullmatch(r"dict[(\[]str, (.*)[)\]]", kind, re.IGNORECASE):
        items = expect(dict, value, place).items()
        return {key: read(item[1], each, f"{place}.{key}") for key, each in items}
    model = getattr(kubernetes.client, kind, None) or getattr(kserve.models, kind)
    names = {key: name for name, key in model.attribute_map.items()}
    fields = {}
    for key, each in expect(dict, value, place).items():
        if key not in names:
            raise ValueError(f"{place}: unknown key {key!r}")
        fields[names[key]] = read(model.openapi_types[names[key]], each, f"{place}.{key}")
    if kind == "V1beta1ModelSpec":
        fields.setdefault("name", "")  # an inlined container, which KServe names itself
    return model(**fields)  # raises if a required field is missing


def expect(kind, value, place):
    if type(value) is not kind:
        raise ValueError(f"{place}: expected {kind.__name__}, got {value!r}")
    return value


def problem(kind, document):
    try:
        read(kind, document, kind)
    except ValueError as error:
        return str(error)
    return None


if __name__ == "__main__":
    print(json.dumps([problem(*pair) for pair in json.load(sys.stdin)]))
