"""Reading JSON schemas, and rewording what pydantic and zod write into what llguidance can enforce.

A caller's schema may hold anything. What is not understood here is left as it is, for the compiler to refuse.
"""

import json
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Schema = Any
"""An object or a boolean, unless it is malformed."""

SHARED = "$shared"
"""A key of the root. It holds the schemas that a rewording needs in several places."""

_HEX = "[0-9a-f]"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-[A-Za-z0-9]+)*)"


def _uuid(version: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"


_OTHER_FORMATS = {f"uuid{version}": _uuid(version) for version in "1345678"} | {"base64": _BASE64, "byte": _BASE64}
FORMAT_PATTERNS = _OTHER_FORMATS | {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": _uuid("[1-8]"),
    "ipv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$",
    "hostname": f"^{_HOST}*$",
    "email": rf"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}+$",
    "uri": r"^[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9A-F]{2})+(#[A-Za-z0-9._~/?=&-]*)?$",
}
"""Inside JSON, llguidance has patterns of its own for the standard formats."""
_FORMATS_OF_ANY_TEXT = ("path", "file-path", "directory-path", "password", "binary")

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_LISTED_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("title", "description")
_KEYWORDS = {"description", "type", "properties", "required", "nullable"}
_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not (isinstance(step, int) and step and value % step),
}
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_JSON_TYPES.values())


def type_of(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def follow(reference: Any, root: Schema) -> Schema:
    """What a `$ref` points at, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): entry for index, entry in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def resolve(schema: Schema, root: Schema) -> dict[str, Any]:
    """A schema's keywords, with those of the ones that it refers to."""
    resolved: dict[str, Any] = schema if isinstance(schema, dict) else {}
    followed = []
    while (reference := resolved.get("$ref")) not in followed and isinstance(target := follow(reference, root), dict):
        followed.append(reference)
        resolved = target | {key: value for key, value in resolved.items() if key != "$ref"}
    return resolved


def moved(schema: Schema, pointer: str) -> Schema:
    """A copy whose references hold once its root stands at `pointer` in a larger schema."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#{pointer}'))


def listed_values(schema: Mapping[str, Any]) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def leaves(schema: Schema, root: Schema) -> Iterator[dict[str, Any]]:
    """The branches of a union, and of unions within it; or else the schema itself."""
    pending, seen = [schema], set()
    while pending:
        if (each := pending.pop()) is False:
            continue
        each = resolve(each, root)
        parts, branches = each.get("allOf"), each.get("anyOf") or each.get("oneOf")
        if isinstance(parts, list):
            if id(parts) not in seen:
                seen.add(id(parts))
                pending.append(_with_its_parts(each, root))
        elif not isinstance(branches, list) or listed_values(each) is not None or each.get("type"):
            yield each
        elif id(branches) not in seen:
            seen.add(id(branches))
            pending += branches


def _with_its_parts(schema: Mapping[str, Any], root: Schema) -> dict[str, Any]:
    """Where two parts of its `allOf` have one keyword, the first holds."""
    merged = {key: value for key, value in schema.items() if key != "allOf"}
    for part in schema["allOf"]:
        merged = resolve(part, root) | merged
    return merged


def types_of(schema: Schema, root: Schema) -> set[str]:
    """The types that a value may have."""
    types: set[str] = set()
    for each in leaves(schema, root):
        if (values := listed_values(each)) is not None:
            types.update(map(type_of, values))
        elif named := _in_lower_case(each.get("type")):
            types.update(name for name in ALL_TYPES if name in (named if isinstance(named, list) else [named]))
        else:
            types |= ALL_TYPES
    return types | {"integer"} if "number" in types else types


def may_be(value: Any, leaf: Mapping[str, Any]) -> bool:
    """Going by the leaf's types, values and bounds. It does not look inside strings, arrays or objects."""
    if value is None and leaf.get("nullable") is True:  # as OpenAPI and transformers write it
        return True
    if type_of(value) not in types_of(leaf, {}):
        return False
    if (values := listed_values(leaf)) is not None:
        return value in values
    is_number = type_of(value) in ("integer", "number")
    bounds = [(holds, leaf[key]) for key, holds in _BOUNDS.items() if type(leaf.get(key)) in (int, float)]
    return not is_number or all(holds(value, bound) for holds, bound in bounds)


def is_unusual(root: Schema) -> bool:
    """Whether it has a reference, a union, or a property that is named like a keyword."""
    pending = [root]
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"} or properties.keys() & _KEYWORDS:
            return True
        pending += [*properties.values(), schema.get("items")]
    return False


def _in_lower_case(named: Any) -> Any:
    """Schemas that were written for Gemini have their types in capitals."""
    if isinstance(named, list):
        return [_in_lower_case(each) for each in named]
    return named.lower() if isinstance(named, str) else named


def tag_of(branches: list[Schema], root: Schema) -> str | None:
    """The property whose value tells these objects apart."""
    objects = [resolve(branch, root) for branch in branches]
    if not objects or not all(
        each.get("type") == "object" and isinstance(each.get("properties"), dict) for each in objects
    ):
        return None
    return next((name for name in objects[0]["properties"] if _tells_apart(name, objects, root)), None)


def _tells_apart(name: str, objects: list[dict[str, Any]], root: Schema) -> bool:
    taken: set[str] = set()
    for each in objects:
        values = set(map(json.dumps, listed_values(resolve(each["properties"].get(name), root)) or ()))
        if not values or values & taken:
            return False
        taken |= values
    return True


def reword(root: Mapping[str, Any]) -> dict[str, Any]:
    """All that is valid under the result is valid under `root`."""
    rewording = _Rewording(dict(root))
    reworded: dict[str, Any] = rewording.of(rewording.root)
    return reworded | {SHARED: rewording.shared} if rewording.shared else reworded


class _Rewording:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self.shared: list[Schema] = []

    def of(self, given: Schema) -> Schema:
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True) and given is not self.root:  # zod's `undefined`
            return False
        schema = {key: self._inside(key, value) for key, value in given.items()}
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        self._format(schema)
        self._property_names(schema)
        self._tagged_union(schema)
        return schema

    def _inside(self, key: str, value: Any) -> Any:
        if key == "type":
            return _in_lower_case(value)
        if key in _ONE_SCHEMA:
            return self.of(value)
        if key in _LISTED_SCHEMAS and isinstance(value, list):
            return [self.of(each) for each in value]
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            return {name: self.of(each) for name, each in value.items()}
        return value

    def _format(self, schema: dict[str, Any]) -> None:
        name = str(schema.get("format"))
        if name in _FORMATS_OF_ANY_TEXT:
            del schema["format"]
        elif name in _OTHER_FORMATS and "pattern" not in schema:
            schema["pattern"] = _OTHER_FORMATS[schema.pop("format")]

    def _property_names(self, schema: dict[str, Any]) -> None:
        """A dictionary or record: its keys become properties, or a pattern for them."""
        if not isinstance(schema.get("propertyNames"), dict):
            return
        names = resolve(schema["propertyNames"], self.root)
        demands = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
        if demands.get("type") == "string":
            del demands["type"]
        if not demands:
            del schema["propertyNames"]
            return
        if "properties" in schema or "patternProperties" in schema:
            return
        values = schema.get("additionalProperties", True)
        if demands.keys() in ({"enum"}, {"const"}) and (keys := listed_values(demands)):
            shared = {"$ref": f"#/{SHARED}/{len(self.shared)}"}
            self.shared.append(values)
            schema["properties"] = {key: shared for key in keys if isinstance(key, str)}
        elif pattern := _key_pattern(demands):
            schema["patternProperties"] = {pattern: values}
        else:
            return
        schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _tagged_union(self, schema: dict[str, Any]) -> None:
        """A tag that has a default may be left out, and then a value would fit several branches."""
        branches = schema.get("oneOf")
        if not isinstance(branches, list) or (tag := tag_of(branches, self.root)) is None:
            return
        for branch in branches:
            required = branch.get("required", [])
            if isinstance(required, list) and tag not in required:
                branch["required"] = [*required, tag]


def _key_pattern(demands: Mapping[str, Any]) -> str | None:
    if demands.keys() == {"pattern"}:
        return str(demands["pattern"])
    if demands.keys() == {"format"}:
        return FORMAT_PATTERNS.get(str(demands["format"]))
    if demands.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{demands.get('minLength', 0)},{demands.get('maxLength', '')}}}$"
    return None
