"""The fields around a chat in a record: its system message, its tools and Alpaca's question."""

from typing import Any

from meshwright.data.examples import Unfit
from meshwright.data.field_values import from_json, text_from
from meshwright.data.files import RecordOptions
from meshwright.data.messages import messages_of, text_of
from meshwright.hub.templates import Message
from meshwright.spec.data import RENDERING_ARGUMENTS

Record = dict[str, Any]


def template_inputs(record: Record, options: RecordOptions) -> tuple[Any, dict[str, Any]]:
    """The record's tools or None, and the template's variables."""
    own = from_json("chat_template_kwargs", record.get("chat_template_kwargs"), dict) or {}
    if reserved := own.keys() & set(RENDERING_ARGUMENTS):
        raise Unfit(f"its chat_template_kwargs has {min(reserved)}. Leave that out.")
    return from_json("tools", record.get("tools"), list) or None, options.variables | own


def instructed(record: Record) -> list[Message]:
    """Alpaca's `history`, and then the user's turn with the instruction and its input."""
    parts = [text_from(name, record.get(name)) for name in ("instruction", "input", "context")]
    parts = parts[:2] if parts[1] == parts[2] else parts
    history = from_json("history", record.get("history"), list) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Unfit("expected history to be a list of pairs, each with a question and its answer.")
    turns = []
    for question, answer in history:
        turns += [said("user", question), said("assistant", answer)]
    return messages_of("messages", [*turns, said("user", "\n\n".join(x for x in parts if x.strip()))])


def system_before(record: Record, first: Message) -> list[Message]:
    """The record's `system` field as a message, unless the chat's first message is that already."""
    if not (system := text_from("system", record.get("system"))).strip():
        return []
    if not is_system(first):
        return [said("system", system)]
    if system.strip() not in text_of(first):
        raise Unfit(
            "it has a system field, and begins with another system message. Join them, or set data.fields "
            "to {system: null} to use the message alone."
        )
    return []


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}
