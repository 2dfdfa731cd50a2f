"""Writes the typed gRPC stubs and the job's JSON Schema. With --check, fails if they are stale."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from meshwright.families.table import FAMILIES, PRESETS
from meshwright.spec import JobSpec
from meshwright.spec.objective import KINDS

ROOT = Path(__file__).absolute().parent
PACKAGE = Path("meshwright_protos/v1")


def generate() -> dict[Path, str]:
    """The text of each generated file, by its path from this folder."""
    sources = sorted(str(path.relative_to(ROOT)) for path in (ROOT / PACKAGE).glob("*.proto"))
    plugins = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "grpc_python")]
        outputs += [f"--{kind}_out=quiet:{folder}" for kind in ("mypy", "mypy_grpc")]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources],
            cwd=ROOT,
            env={**os.environ, "PATH": plugins},
            check=True,
        )
        files = {PACKAGE / path.name: path.read_text() for path in (Path(folder) / PACKAGE).iterdir()}
    return {**files, PACKAGE / "job.schema.json": json.dumps(job_schema(), indent=2) + "\n"}


def job_schema() -> dict[str, Any]:
    """`model` takes the keys of every built-in family, and any key beside a family of the user's own."""
    schema = JobSpec.model_json_schema()
    model = schema["$defs"]["ModelSpec"]
    for family in FAMILIES.values():
        own = family.model_json_schema()
        schema["$defs"] = own["$defs"] | schema["$defs"]
        model["properties"] |= own["properties"] | model["properties"]
    model["properties"]["family"]["examples"] = list(FAMILIES)
    model["properties"]["preset"]["examples"] = list(PRESETS)
    model["if"] = {"properties": {"family": {"pattern": ":"}}, "required": ["family"]}
    model["else"] = {"propertyNames": {"enum": list(model["properties"])}}
    _add_objectives(schema["$defs"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _add_objectives(definitions: dict[str, Any]) -> None:
    """`objective` takes the keys of its `kind`, and any key beside a kind of the user's own."""
    objective, cases = definitions["ObjectiveSpec"], []
    objective["properties"]["kind"]["examples"] = list(KINDS)
    default = objective["properties"]["kind"]["default"]
    for kind, section in KINDS.items():
        own = section.model_json_schema()
        for name, definition in (own.pop("$defs", {}) | {section.__name__: own}).items():
            definitions.setdefault(name, definition)
        is_kind = {"properties": {"kind": {"const": kind}}, "required": [] if kind == default else ["kind"]}
        cases.append({"if": is_kind, "then": {"$ref": f"#/$defs/{section.__name__}"}})
    objective["allOf"] = cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    check = parser.parse_args().check
    stale = {
        path: text
        for path, text in generate().items()
        if not (ROOT / path).exists() or (ROOT / path).read_text() != text
    }
    if check and stale:
        sys.exit(f"Stale: {', '.join(sorted(path.name for path in stale))}. Run python protos/generate.py.")
    for path, text in stale.items():
        (ROOT / path).write_text(text)


if __name__ == "__main__":
    main()
