"""Between the text of a job file on a page and the JSON that the service takes."""

import io
import json
import re

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from meshwright.spec import Document, InputError
from meshwright.spec.argument_keys import with_real_keys
from meshwright.spec.documents import MOST_BYTES, parse_document

TOO_LARGE = f"A job file may have at most {MOST_BYTES // 1024} KiB."


def read_job_file(text: str) -> tuple[str, bool]:
    """The job as JSON, and whether it is a script."""
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    if len(text.encode()) > MOST_BYTES:
        raise InputError(TOO_LARGE)
    document = parse_document(text, "The job")
    if document.get("code") is not None:
        raise InputError("code: a page cannot send a folder. Use `meshwright submit` for this job.")
    return bounded_json(document), document.get("script") is not None


def bounded_json(document: Document) -> str:
    """It gives up at the limit, since YAML's aliases can repeat one long text into gigabytes."""
    text = io.StringIO()
    for piece in json.JSONEncoder().iterencode(document):
        text.write(piece)
        if text.tell() > MOST_BYTES:
            raise InputError(f"{TOO_LARGE} As JSON, with its aliases written out, this one has more.")
    return text.getvalue()


def write_job_file(document: Document) -> str:
    """YAML that `read_job_file` reads as the same job."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, MOST_BYTES
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(with_real_keys(document), text := io.StringIO())
    # Indenting can take a job that was accepted past the limit.
    return text.getvalue() if len(text.getvalue().encode()) <= MOST_BYTES else json.dumps(document)


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """Double quotes keep what a text area or the parser would change, such as a no-break space."""
        style = None if re.fullmatch(r"[\w ./:@=+*-]+", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)
