"""A record's roles, calls, marks and other fields arrive whole."""

import json

import pytest

from meshwright.spec import InputError
from tests.trainer.data.test_chats import WITH_CALLS, call, chat, template


def test_other_names_for_roles_are_understood_and_an_unknown_one_is_named(shown):
    turns = [("developer", "Hush."), ("Human", "a?"), ("function_call", '{"name": "tide", "arguments": {}}')]
    turns += [("observation", "six"), ("model", "A")]
    record = {"conversations": [{"from": role, "value": text} for role, text in turns]}

    assert shown(WITH_CALLS, record) == [
        ("system:Hush.$user:a?$assistant:tide{}$tool:six$assistant:A$", "tide{}$A$")
    ]
    with pytest.raises(InputError, match="line 1: message 2 has the role 'helper'"):
        shown(WITH_CALLS, [*chat("a?"), {"role": "helper", "content": "A"}])


@pytest.mark.parametrize(
    "mark",
    [
        {"label": False},
        {"label": 0},
        {"label": "FALSE"},
        {"label": "undesirable"},
        {"label": "sums", "kto_tag": False},
        {"weight": "0"},
    ],
)
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a?", "completion": "A"},
        {"messages": chat("a?", "A")},
        {"instruction": "a?", "output": "A"},
        {"text": chat("a?", "A")},
    ],
    ids=lambda record: next(iter(record)),
)
def test_an_answer_that_is_marked_as_bad_is_not_trained_on(shown, record, mark):
    assert len(shown(template(), record | mark, record | {"label": True})) == 1
    assert len(shown(template(), record | mark, record, fields={"label": None})) == 2


def test_a_system_field_is_shown_once_and_never_dropped(shown):
    messages = [{"role": "system", "content": "Hush."}, *chat("a?", "A")]
    records = [{"system": "Hush.", "messages": each} for each in (messages, messages[1:])]
    assert [text for text, _ in shown(template(), *records)] == ["system:Hush.$user:a?$assistant:A$"] * 2

    other = {"system": "Shout.", "messages": messages}
    with pytest.raises(InputError, match="line 1: it has a system field, and begins with another"):
        shown(template(), other)
    assert shown(template(), other, fields={"system": None})[0][0].startswith("system:Hush.$user")


@pytest.mark.parametrize("label", [2, "2", -1, 0.5, "No", "negative"])
def test_a_label_that_may_be_a_class_or_a_verdict_is_refused(shown, label):
    with pytest.raises(InputError, match=r"line 1: its label is .*\{label: null\}"):
        shown(None, {"prompt": "a?", "completion": "A", "label": label})


def test_a_documents_label_and_a_category_are_no_verdict(shown):
    assert len(shown(None, *({"text": "Dull.", "label": label} for label in (0, 2, "no")))) == 3
    assert len(shown(None, {"prompt": "a?", "completion": "A", "label": "sums"})) == 1


def test_a_chat_in_a_field_of_another_name_keeps_its_system_field(shown):
    found = shown(template(), {"talk": chat("a?", "A"), "system": "Hush."}, text_field="talk")
    assert found == [("system:Hush.$user:a?$assistant:A$", "A$")]


def test_a_pair_of_texts_does_not_drop_its_system_field(shown):
    record = {"system": "Hush.", "prompt": "a?", "completion": "A"}
    with pytest.raises(InputError, match="line 1: a pair of texts has no place for its system field"):
        shown(template(), record)
    as_chat = shown(template(), record, fields={"instruction": "prompt", "output": "completion"})
    assert as_chat == [("system:Hush.$user:a?$assistant:A$", "A$")]
    assert shown(None, record | {"prompt": "Hush. a?"})[0][1] == "A$"


@pytest.mark.parametrize("prompt", ["a?", chat("a?")])
@pytest.mark.parametrize("skipped", [0, 1])
def test_the_chosen_answer_follows_its_question_once(shown, prompt, skipped):
    record = {"prompt": prompt, "chosen": chat("a?", "A")[skipped:], "rejected": []}
    assert shown(template(), record, fields={"messages": "chosen"}) == [("user:a?$assistant:A$", "A$")]


def test_an_empty_input_does_not_hide_the_context(shown):
    record = {"instruction": "a?", "input": "", "context": "Hull", "output": "A"}
    assert shown(template(), record)[0][0] == "user:a?\n\nHull$assistant:A$"


def test_a_usual_name_comes_before_the_same_in_capitals(shown):
    assert shown(None, {"text": "Tide.", "Text": "Other.", "Messages": 3})[0][1] == "Tide.$"


@pytest.mark.parametrize("key", ["arguments", "parameters", "args"])
def test_calls_in_rows_of_their_own_are_one_turn_and_keep_their_arguments(shown, key):
    calls = [{"role": "tool_call", "content": json.dumps({"name": "tide", key: {"day": n}})} for n in (1, 2)]
    assert shown(WITH_CALLS, chat("a?") + calls)[0][1] == 'tide{"day": 1}tide{"day": 2}$'


def test_arguments_under_an_unknown_key_are_refused(shown):
    with pytest.raises(InputError, match="a call in message 2 has given, and no arguments"):
        shown(WITH_CALLS, [*chat("a?"), call({}) | {"tool_calls": [{"name": "tide", "given": {"day": 1}}]}])


@pytest.mark.parametrize("field", ["tools", "functions"])
def test_bare_tools_are_wrapped_for_a_template_that_needs_it(shown, field):
    record = {"messages": chat("a?", "A"), field: [{"name": "tide"}]}
    source = "{{ tools[0].function.name + '|' if tools }}" + template()
    assert shown(source, record)[0][0] == "tide|user:a?$assistant:A$"


def test_a_blank_field_for_reasoning_adds_none_and_hides_none(shown):
    source = template("{{ '<r>' + m.thinking + '</r>' if 'thinking' in m }}{{ m.content }}")
    blank = chat("", "A")[1] | {"reasoning_content": ""}
    found = shown(source, [*chat("a?"), blank], [*chat("a?"), blank | {"reasoning": "hm"}])
    assert [trained for _, trained in found] == ["A$", "<r>hm</r>A$"]


def test_an_answer_in_json_is_text_unless_both_sides_of_its_pair_are_messages(shown):
    staff = json.dumps([{"role": "cook", "content": "soup"}])
    asked, answered = (json.dumps([x], indent=1, sort_keys=True) for x in chat("a?" * 40, "A"))
    records = {"prompt": "Who? ", "completion": staff}, {"prompt": asked, "completion": answered}
    assert [trained for _, trained in shown(template(), *records)] == [f"{staff}$", "A$"]
    with pytest.raises(InputError, match="line 1: prompt is text that is not valid JSON"):
        shown(template(), {"prompt": str(chat("a?")), "completion": str(chat("", "A")[1:])})
