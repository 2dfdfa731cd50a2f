"""A chat's messages, from the ways in which people store them to the one that templates expect."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from meshwright.data.examples import Unfit
from meshwright.hub.templates import Message

REASONING = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_ROLES_OF_SOME_TEMPLATES = ("developer", "ipython", "environment")
_MARKS = ("weight", "label", "train", "training", "loss")
_PLAIN_KEYS = {"role", "content"}


def messages_of(field: str, value: Any) -> list[Message]:
    """With their own roles, parts and calls. `forms_of` says what to render."""
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise Unfit(f"expected {field} to be a list of messages, each with a role and content.")
    return [_message(message, number) for number, message in enumerate(value, 1)]


def forms_of(messages: list[Message]) -> Iterator[list[Message]]:
    """The same chat in each form that a template may need, with the usual one first.

    That is what transformers renders for a server: the four usual roles, text as content, arguments as an
    object, and no key for null content.
    """
    usual = [_usual(message, number) for number, message in enumerate(messages, 1)]
    tried: list[list[Message]] = []
    for base in (usual, messages):
        for no_content in ({}, {"content": ""}, {"content": None}):
            if (form := [each if "content" in each else each | no_content for each in base]) not in tried:
                tried.append(form)
                yield form


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def functions_of(message: Message) -> list[dict[str, Any]]:
    """The name and the arguments of each of its calls."""
    return [call.get("function", call) for call in message.get("tool_calls", ())]


def is_answer(message: Message) -> bool:
    """Whether it is to be trained on. A blank turn would teach the model to say nothing."""
    if message["role"] != "assistant":
        return False
    has_words = text_of(message).strip() or "tool_calls" in message or any(map(message.get, REASONING))
    return bool(has_words) and not any(is_false(message[key]) for key in _MARKS if key in message)


def is_false(mark: Any) -> bool:
    if isinstance(mark, str):
        return mark.strip().lower() in ("false", "no", "0", "0.0", "-1", "bad", "rejected")
    return isinstance(mark, int | float) and mark <= 0


def from_json(field: str, value: Any, kind: type) -> Any:
    """Tables often hold a list or an object as its JSON. An empty cell gives None."""
    if is_null(value) or (isinstance(value, str) and not value.strip()):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, kind | None):
        return value
    raise Unfit(f"{field} is {kind_of(value)}. Use {kind_of(kind())}, or the JSON of one.")


def is_null(value: Any) -> bool:
    return value is None or value != value


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}
    return (names | {str: "text", type(None): "null"}).get(type(value), type(value).__name__)


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name)[1:-1] for name in names)[:300] or "none"


def _message(stored: dict[str, Any], number: int) -> Message:
    if (
        stored.keys() == _PLAIN_KEYS
        and type(stored["content"]) is str
        and stored["role"] in ("user", "assistant")
    ):
        return stored
    # A table gives every message every key, and templates ask only whether a key is there.
    message = {key: value for key, value in stored.items() if value is not None}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    has_something = {"content", "value", "tool_calls", "function_call", *REASONING} & stored.keys()
    if not isinstance(message.get("role"), str) or not has_something:
        raise Unfit(f"a message needs role and content. Message {number} has {listed(stored)}.")
    if (role := message["role"].strip().lower()) not in _ROLES:
        raise Unfit(
            f"message {number} has the role {message['role'][:80]!r}. Use system, user, assistant or tool."
        )
    message["role"] = role if role in _ROLES_OF_SOME_TEMPLATES else _ROLES[role]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call") and not calls:
        calls = message.pop("content", None)
    if calls := _calls(calls, number):
        message["tool_calls"] = calls
    for key in (key for key in REASONING if not isinstance(message.get(key, ""), str)):
        raise Unfit(f"the {key} of message {number} is {kind_of(message[key])}. Use text.")
    if reasoning := [message[key] for key in REASONING if key in message]:
        # Templates differ in the key that they read, so transformers fills both.
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    content = message.get("content", "")
    if isinstance(content, str) or (isinstance(content, list) and all(map(_is_text_part, content))):
        return message
    if _ROLES[role] != "tool":
        raise Unfit(f"the content of message {number} is {kind_of(content)}, and not all text. Use text.")
    return message | {"content": json.dumps(content, ensure_ascii=False, default=str)}


def _calls(stored: Any, number: int) -> list[dict[str, Any]]:
    with contextlib.suppress(ValueError, RecursionError):
        stored = json.loads(stored) if isinstance(stored, str) else stored
    calls = stored if isinstance(stored, list) else [stored] if stored else []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise Unfit(f"a call in message {number} needs a function with a name and arguments.")
    return calls


def _usual(message: Message, number: int) -> Message:
    changes: dict[str, Any] = {}
    if message["role"] in _ROLES_OF_SOME_TEMPLATES:
        changes["role"] = _ROLES[message["role"]]
    if isinstance(message.get("content"), list):
        changes["content"] = text_of(message)
    if "tool_calls" in message:
        changes["tool_calls"] = [_usual_call(call, number) for call in message["tool_calls"]]
    return message | changes if changes else message


def _usual_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function") or {key: call.get(key) for key in ("name", "arguments")}
    arguments = from_json(
        f"the arguments field of a call in message {number}", function.get("arguments"), dict
    )
    rest = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function", **rest, "function": function | {"arguments": arguments or {}}}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
