"""The RPCs and messages, with the comments that jobs.proto gives them."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet

_PROTOS = Path(__file__).absolute().parents[2] / "protos"
# The numbers of the fields in descriptor.proto by which a comment's place is given.
_MESSAGE, _SERVICE, _MEMBER = 4, 6, 2


def parts() -> Iterator[str]:
    file = _parsed()
    comments = {
        tuple(at.path): " ".join(at.leading_comments.split()) for at in file.source_code_info.location
    }
    yield "\n## Calls\n\n| RPC | takes | returns | does |\n|---|---|---|---|\n"
    for index, call in enumerate(file.service[0].method):
        returns = "a stream of " * call.server_streaming + _link(call.output_type)
        does = comments[_SERVICE, 0, _MEMBER, index]
        yield f"| `{call.name}` | {_link(call.input_type)} | {returns} | {does} |\n"
    yield "\n## Messages\n"
    for number, message in enumerate(file.message_type):
        about = comments[_MESSAGE, number] or "It has no fields." * (not message.field)
        yield f"\n### {message.name}\n" + f"\n{about}\n" * bool(about)
        yield "\n| field | type | meaning |\n|---|---|---|\n" * bool(message.field)
        maps = {each.name: ", ".join(map(_type, each.field)) for each in message.nested_type}
        for index, field in enumerate(message.field):
            entry = maps.get(field.type_name.rpartition(".")[2])
            kind = f"map of {entry}" if entry else _type(field)
            yield f"| `{field.name}` | {kind} | {comments[_MESSAGE, number, _MEMBER, index]} |\n"
    for enum in file.enum_type:
        yield f"\n### {enum.name}\n\n{', '.join(f'`{value.name}`' for value in enum.value)}.\n"


def _parsed() -> FileDescriptorProto:
    with tempfile.NamedTemporaryFile() as output:
        flags = ["-I.", "--include_source_info", f"--descriptor_set_out={output.name}"]
        command = [sys.executable, "-m", "grpc_tools.protoc", *flags, "meshwright_protos/v1/jobs.proto"]
        subprocess.run(command, cwd=_PROTOS, check=True)
        return FileDescriptorSet.FromString(Path(output.name).read_bytes()).file[0]


def _type(field: FieldDescriptorProto) -> str:
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = _link(field.type_name) if field.type_name else scalar
    if field.label == field.LABEL_REPEATED:
        return f"repeated {name}"
    return (
        f"optional {name}"
        if field.proto3_optional
        else f"one of: {name}"
        if field.HasField("oneof_index")
        else name
    )


def _link(full_name: str) -> str:
    name = full_name.rpartition(".")[2]
    return f"[{name}](#{name.lower()})" if full_name.startswith(".meshwright.") else name
