"""Converts a chat's messages from the formats that data sets use to the one that templates expect."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from meshwright.data.answer_labels import is_bad_message
from meshwright.data.examples import Unfit
from meshwright.data.field_values import from_json, kind_of, listed
from meshwright.hub.templates import Message

REASONING = ("reasoning_content", "thinking", "reasoning")

_CALLERS = ("function_call", "tool_call")
"""The roles of a row whose content is a call."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_ROLES_OF_SOME_TEMPLATES = ("developer", "ipython", "environment")
_PLAIN_KEYS = {"role", "content"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_KEYS_OF_CALLS = {"name", "id", "call_id", "type", "index", *_ARGUMENTS}


def messages_of(field: str, value: Any) -> list[Message]:
    """Validates a field's messages, keeping their parts and calls. `forms_of` gives the forms to render."""
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise Unfit(f"expected {field} to be a list of messages, each with a role and content.")
    found: list[Message] = []
    for number, stored in enumerate(value, 1):
        message = _message(stored, number)
        # Calls in consecutive rows are parallel calls, and belong to one turn.
        is_parallel = found and _is_a_call(stored) and _is_a_call(value[number - 2])
        if is_parallel and is_answer(message) == is_answer(found[-1]):
            found[-1]["tool_calls"] = [*found[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            found.append(message)
    return found


def forms_of(messages: list[Message], tools: Any) -> Iterator[tuple[list[Message], Any]]:
    """Yields the chat and its tools in each form that a template may need, with the usual form first.

    The usual form is what transformers renders for a server: the four usual roles, text in place of parts,
    arguments as an object, and no key for null content.
    """
    yield (first := [_usual(message, number) for number, message in enumerate(messages, 1)], tools)
    tried, wrapped = [(first, tools)], tools and [_wrapped(tool) for tool in tools]
    blanks: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})
    for each_tools, base, as_text, blank in itertools.product(
        (tools, wrapped), (first, messages), (False, True), blanks
    ):
        chat = [each | {"content": text_of(each)} if as_text and holds_data(each) else each for each in base]
        form = ([each if "content" in each else each | blank for each in chat], each_tools)
        if form not in tried:
            tried.append(form)
            yield form


def text_of(message: Message) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    if holds_data(message):
        return json.dumps(content, ensure_ascii=False, default=str)
    return "".join(part["text"] for part in content or ())


def holds_data(message: Message) -> bool:
    """Whether its content is an object, a number or the like, as a tool's result may be."""
    if isinstance(content := message.get("content"), list):
        return not (all(map(_is_text_part, content)) and (content or _ROLES[message["role"]] != "tool"))
    return not isinstance(content, str | None)


def has_parts(message: Message) -> bool:
    """Whether its content is a list of text parts."""
    return isinstance(message.get("content"), list) and not holds_data(message)


def functions_of(message: Message) -> list[dict[str, Any]]:
    """The name and the arguments of each of its calls."""
    return [call.get("function", call) for call in message.get("tool_calls", ())]


def is_answer(message: Message) -> bool:
    """Whether the message is trained on. A blank turn is not: it would teach the model to say nothing."""
    if message["role"] != "assistant":
        return False
    has_words = text_of(message).strip() or "tool_calls" in message or any(map(message.get, REASONING))
    return bool(has_words) and not is_bad_message(message)


def _message(stored: dict[str, Any], number: int) -> Message:
    if (
        stored.keys() == _PLAIN_KEYS
        and type(stored["content"]) is str
        and stored["role"] in ("user", "assistant")
    ):
        return stored
    # Drop nulls: a table gives every message every key, and templates test only whether a key is there.
    message = {key: value for key, value in stored.items() if value is not None}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    has_something = {"content", "value", "tool_calls", "function_call", *REASONING} & stored.keys()
    if not isinstance(message.get("role"), str) or not has_something:
        filled = listed(key for key, value in stored.items() if value is not None)
        raise Unfit(f"a message needs role and content. Message {number} has {filled}.")
    if (role := message["role"].strip().lower()) not in _ROLES:
        raise Unfit(
            f"message {number} has the role {message['role'][:80]!r}. Use system, user, assistant or tool."
        )
    message["role"] = role if role in _ROLES_OF_SOME_TEMPLATES else _ROLES[role]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in _CALLERS and not calls:
        calls = message.pop("content", None)
    if calls := _calls(calls, number):
        message["tool_calls"] = calls
    message |= _reasoning(message, number)
    if _ROLES[role] == "tool" or not holds_data(message):
        return message
    if type(content := message["content"]) in (int, float) and content == content:
        return message | {"content": str(content)}
    raise Unfit(f"the content of message {number} is {kind_of(content)}, and not all text. Use text.")


def _reasoning(message: Message, number: int) -> dict[str, str]:
    """Copies the reasoning to the usual keys that are blank, since templates differ in which they read."""
    for key in REASONING:
        if not isinstance(message.get(key, ""), str):
            raise Unfit(f"the {key} of message {number} is {kind_of(message[key])}. Use text.")
    filled = {key: message[key] for key in REASONING if message.get(key, "").strip()}
    return {key: text for text in list(filled.values())[:1] for key in REASONING[:2] if key not in filled}


def _is_a_call(stored: dict[str, Any]) -> bool:
    return str(stored.get("role") or stored.get("from")).strip().lower() in _CALLERS


def _calls(stored: Any, number: int) -> list[dict[str, Any]]:
    with contextlib.suppress(ValueError, RecursionError):
        stored = json.loads(stored) if isinstance(stored, str) else stored
    calls = stored if isinstance(stored, list) else [stored] if stored else []
    return [
        call | {"function": _function(call["function"], number)}
        if isinstance(call, dict) and "function" in call
        else _function(call, number)
        for call in calls
    ]


def _function(stored: Any, number: int) -> dict[str, Any]:
    """A call's function, with its arguments under the key `arguments`."""
    if not (isinstance(stored, dict) and isinstance(stored.get("name"), str)):
        raise Unfit(f"a call in message {number} needs a function with a name and arguments.")
    if key := next((key for key in _ARGUMENTS if stored.get(key) is not None), None):
        kept = {name: value for name, value in stored.items() if name == key or name not in _ARGUMENTS}
        return {"arguments" if name == key else name: value for name, value in kept.items()}
    if others := [name for name, value in stored.items() if value is not None and name not in _KEYS_OF_CALLS]:
        raise Unfit(f"a call in message {number} has {listed(others)}, and no arguments. Put that there.")
    return stored


def _usual(message: Message, number: int) -> Message:
    changes: dict[str, Any] = {}
    if message["role"] in _ROLES_OF_SOME_TEMPLATES:
        changes["role"] = _ROLES[message["role"]]
    if has_parts(message):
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


def _wrapped(tool: Any) -> Any:
    """Wraps a bare function in the tool format of OpenAI's API."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
