"""Describe the commands, config schemas and signatures of whichever version is imported.

Everything is reached through documented names, so this works before and after internal renames.
"""

import enum
import inspect
import pkgutil
import tomllib
from pathlib import Path
from unittest import mock

import pydantic
import typer

import siglip_eval
import siglip_train

DOCUMENTED_PATHS = (
    "siglip_eval.data.overlap.find_overlap",
    "siglip_eval.data.poolfile.open_pool",
    "siglip_eval.data.readers.read_rows",
    "siglip_eval.data.starter.init_pool",
    "siglip_eval.models.encoder.load_encoder",
    "siglip_eval.serve.limits.Limits",
    "siglip_eval.stats.calibration.evaluate_calibration",
    "siglip_eval.stats.calibration.fit_calibration",
    "siglip_eval.stats.targets.Targets",
    "siglip_eval.tasks.audit.audit_pool",
    "siglip_eval.tasks.calibrate.calibrate",
    "siglip_eval.tasks.overlap.refuse_overlap",
    "siglip_eval.tasks.split.split_pool",
    "siglip_eval.tasks.thresholds.load_thresholds",
    "siglip_train.SigLipLoss.forward",
    "siglip_train.records.curves.write_curves",
)


class InterceptedCall(BaseException):
    """Carries the first argument of an intercepted method past the product's error handling."""


def intercept_call(owner, method_name, function, *arguments):
    """Call `function` until it reaches the method, and return that method's `self` or `cls`."""

    def raise_receiver(receiver, *_arguments, **_options):
        raise InterceptedCall(receiver)

    is_classmethod = inspect.ismethod(getattr(owner, method_name))
    replacement = classmethod(raise_receiver) if is_classmethod else raise_receiver
    with mock.patch.object(owner, method_name, replacement):
        try:
            function(*arguments)
        except InterceptedCall as call:
            return call.args[0]
    raise AssertionError(f"{function.__name__} did not call {owner.__name__}.{method_name}.")


def load_entry_points():
    """Map each program's name to its main function."""
    project = tomllib.loads((Path(siglip_eval.__file__).parents[1] / "pyproject.toml").read_text())
    scripts = project["project"]["scripts"]
    return {program: pkgutil.resolve_name(target) for program, target in scripts.items()}


def serialize_default(value):
    value = value.value if isinstance(value, enum.Enum) else value
    if isinstance(value, list | tuple):
        return [serialize_default(element) for element in value]
    if isinstance(value, Path):
        return value.as_posix()
    return value if isinstance(value, str | int | float | None) else "<object>"


def describe_commands():
    """Map 'PROGRAM COMMAND', and each of its options and argument positions, to its properties."""
    entries = {}
    for program, main in load_entry_points().items():
        group = typer.main.get_command(intercept_call(typer.Typer, "__call__", main))
        commands = {f"{program} {name}": command for name, command in group.commands.items()}
        for prefix, command in ({program: group} | commands).items():
            arguments = [p for p in command.params if p.param_type_name == "argument"]
            entries[prefix] = {"required": []}
            for parameter in command.params:
                if parameter in arguments:
                    names = [f"<argument {arguments.index(parameter) + 1}>"]
                else:
                    names = [*parameter.opts, *parameter.secondary_opts]
                entries[prefix]["required"] += names[:1] if parameter.required else []
                annotation = parameter.type_descriptor.annotation
                is_enum = isinstance(annotation, enum.EnumType)
                accepted = [member.value for member in annotation] if is_enum else ["any"]
                accepted += ["repeated"] if parameter.multiple or parameter.nargs == -1 else []
                for name in names:
                    entries[f"{prefix} {name}"] = {
                        "accepts": accepted,
                        "default": serialize_default(parameter.default),
                        "flag": getattr(parameter, "is_flag", False),
                    } | ({"envvar": parameter.envvar} if parameter.envvar else {})
    return entries


def describe_configs(temporary_directory):
    """Map each key path of the pool, suite, training and study configs to its properties."""
    config_path, output_directory = temporary_directory / "config.yaml", temporary_directory / "out"
    config_path.write_text("key: value\n")
    calls = {
        "pool": (siglip_eval.open_pool, config_path),
        "suite": (siglip_eval.run_suite, config_path),
        "training": (siglip_train.train, config_path, output_directory),
        "study": (siglip_train.run_study, config_path, output_directory),
    }
    entries = {}
    for name, call in calls.items():
        schema = intercept_call(pydantic.BaseModel, "model_validate", *call).model_json_schema()
        flatten_schema(schema, name, schema.get("$defs", {}), entries)
    return entries


def flatten_schema(schema, path, definitions, entries):
    entry = entries.setdefault(path, {"accepts": []})
    # A section's default is the defaults of its keys, which have their own entries.
    if "default" in schema and not isinstance(schema["default"], dict):
        entry["default"] = schema["default"]
    if "$ref" in schema:
        flatten_schema(definitions[schema["$ref"].rpartition("/")[2]], path, definitions, entries)
    for alternative in schema.get("anyOf", ()):
        flatten_schema(alternative, path, definitions, entries)
    if "const" in schema or "enum" in schema:
        entry["accepts"] += [f"={value}" for value in schema.get("enum") or [schema["const"]]]
    elif "type" in schema:
        entry["accepts"].append(schema["type"])
    if "properties" in schema:
        entry["required"] = schema.get("required", [])
    children = schema.get("properties", {}) | {
        name: schema[key]
        for name, key in (("[]", "items"), ("*", "additionalProperties"))
        if isinstance(schema.get(key), dict)
    }
    for name, child in children.items():
        flatten_schema(child, f"{path}.{name}", definitions, entries)


def describe_signatures():
    """Map each public callable, and each of its parameters, to its properties."""
    exported = [
        f"{package.__name__}.{name}"
        for package in (siglip_eval, siglip_train)
        for name in package.__all__
    ]
    entries = {}
    for path in (*exported, *DOCUMENTED_PATHS):
        target = pkgutil.resolve_name(path)
        entries[path] = {"required": []}
        if not callable(target) or (inspect.isclass(target) and issubclass(target, Exception)):
            continue
        for position, (name, parameter) in enumerate(inspect.signature(target).parameters.items()):
            entry = entries[f"{path}({name})"] = {}
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if parameter.kind != parameter.KEYWORD_ONLY:
                entry["position"] = position
            if parameter.default is parameter.empty:
                entries[path]["required"].append(name)
            else:
                entry["default"] = serialize_default(parameter.default)
    return entries


def find_incompatibilities(released, current):
    """List what `released` offered and `current` does not. Additions are compatible."""
    problems = [f"{name} was removed" for name in released if name not in current]
    for name in released.keys() & current.keys():
        for key, expected in released[name].items():
            actual = current[name].get(key, "<missing>")
            if key == "accepts":
                is_compatible = set(expected) <= set(actual) or (
                    "any" in actual and "repeated" not in expected
                )
            elif key == "required":
                is_compatible = set(actual) <= set(expected)
            else:
                is_compatible = actual == expected
            if not is_compatible:
                problems.append(f"{name}: {key} was {expected!r}, and is {actual!r}")
    return sorted(problems)
