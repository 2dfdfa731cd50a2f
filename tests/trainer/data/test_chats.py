"""Each answer is trained on in full, in the context that serving would give it."""

import json

import pytest

from meshwright.data.answer_contexts import turn_of
from meshwright.hub.chat_format import ChatFormats
from meshwright.hub.tokenizer import Tokenizer
from meshwright.spec import InputError
from tests.trainer.data.corpora import examples, opened, pieces
from tests.trainer.hub.folders import END, START, write_lines, write_tokenizer

PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"


def template(turn="{{ m.content }}", prompt=PROMPT):
    return "{% for m in messages %}{{ m.role }}:" + turn + "<|end|>{% endfor %}" + prompt


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WITH_CALLS = template("{{ m.content }}" + CALLS)
FORGETFUL = template("{{ m.content if loop.last else m.content.split('</r>')[-1] }}")


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def call(arguments, **message):
    function = {"name": "tide", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}], **message}


def test_answers_share_an_example_until_the_template_rewrites_one(shown):
    assert shown(FORGETFUL, chat("a?", "A", "b?", "<r>hm</r>B", "c?", "C")) == [
        ("user:a?$assistant:A$user:b?$assistant:<r>hm</r>B$", "A$<r>hm</r>B$"),
        ("user:a?$assistant:A$user:b?$assistant:B$user:c?$assistant:C$", "C$"),
    ]


@pytest.mark.parametrize(
    ("question", "first", "second"),
    [
        ("{{ rules }}{{ m.content }}", "[Hush.a?]A$", "[a?]A$[Hush.b?]B$"),
        ("{{ m.content }}{{ rules }}", "[a?Hush.]A$", "[a?]A$[b?Hush.]B$"),
    ],
)
def test_a_system_message_that_moves_to_the_last_question_is_before_each_answer(
    shown, question, first, second
):
    moving = (
        "{% for m in messages[1:] %}{% set rules = messages[0].content if loop.last else '' %}"
        "{% if m.role == 'user' %}[" + question + "]{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Hush."}, *chat("a?", "A", "b?", "B")]
    assert shown(moving, messages) == [(first, "A$"), (second, "B$")]


def test_what_the_prompt_writes_is_context_even_if_the_template_omits_it_later(shown):
    closed = template(prompt=PROMPT.replace(":", ":<r></r>"))
    assert shown(closed, chat("a?", "A")) == [("user:a?$assistant:<r></r>A$", "A$")]
    opening = template(prompt=PROMPT.replace(":", ":<r>"))
    assert shown(opening, chat("a?", "<r>hm</r>A")) == [("user:a?$assistant:<r>hm</r>A$", "hm</r>A$")]


@pytest.mark.parametrize(
    ("ending", "closing"),
    [
        ("<|end|>\n{% endfor %}", "<|end|>"),
        ("<|start|>\n{% endfor %}{% if not add_generation_prompt %}<|end|>{% endif %}", "<|start|>"),
        ("<|begin|>{% endfor %}<|start|>assistant<|start|>", "<|begin|>"),
        ("</a> <|start|><|end|>{% endfor %}", "</a> <|start|><|end|>"),
        (" [over]\n\n{% endfor %}", " [over]"),
    ],
)
def test_an_answer_ends_where_a_model_would_stop(tmp_path, ending, closing):
    source = "{% for m in messages %}{{ m.content }}" + ending
    assert (
        ChatFormats(Tokenizer.load("", write_tokenizer(tmp_path, source))).choose(False, None).closing
        == closing
    )


def test_an_answer_that_ends_in_a_bracket_keeps_its_own_line_end(tmp_path):
    tokenizer = Tokenizer.load("", write_tokenizer(tmp_path, template().replace("<|end|>", "{{ '\\n\\n' }}")))
    assert (
        turn_of(ChatFormats(tokenizer).choose(False, None), chat("a?", "</p>"), None, 1).answer == "</p>\n\n"
    )


def test_the_context_has_the_tokens_of_serving_where_a_token_would_lie_across_the_seam(tmp_path):
    source = template(prompt=PROMPT.replace(":", ": ")).replace(":{{", ": {{")
    folder = write_tokenizer(tmp_path / "tokenizer", source)
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat("a?", "the one", "b?", "B")}])
    encode = Tokenizer.load("", folder).encode

    found = sorted(pieces(opened(path, tokenizer=folder).train), key=lambda piece: len(piece[0]))

    first = "user: a?<|end|>assistant: "
    contexts = encode([first, f"{first}the one<|end|>user: b?<|end|>assistant: "])
    assert [tokens[: weights.index(1)] for tokens, weights in found] == [x.tolist() for x in contexts]


@pytest.mark.parametrize(
    ("source", "record", "lost"),
    [
        (template("{{ m.content[:9] }}"), chat("a?", "A long answer"), r"content of message 2 \(assistant\)"),
        (template("{{ m.content.split('</r>')[-1] }}"), chat("a?", "<r>hm</r>A"), "content of message 2"),
        (template(), [*chat("a?"), call({})], "the call of 'tide' in message 2"),
        (template("{{ '' + m.content }}"), [*chat("a?"), call({}, content=None)], "the call of 'tide'"),
        (template("{{ m.content }}{# tool_calls #}"), [*chat("a?"), call({})], "the call of 'tide'"),
        (
            WITH_CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:0]"),
            [*chat("tide?"), call({})],
            "the call",
        ),
        (WITH_CALLS.replace(" | tojson", " | length"), [*chat("a?"), call({"port": "Hull"})], "the call"),
        (
            template("{{ m.content if not m.tool_calls }}" + CALLS),
            [*chat("a?"), call({}, content="Wait.")],
            "content",
        ),
        (template(), [*chat("a?"), {"role": "assistant", "content": "A", "thinking": "hm"}], "the reasoning"),
        (
            template(),
            {"messages": chat("tide?", "A"), "tools": [{"name": "tide", "doc": "Tells it."}]},
            "its tools",
        ),
        (
            template("{{ m.content if m.role != 'system' }}"),
            [{"role": "system", "content": "a?"}, *chat("a?", "A")],
            r"content of message 1 \(system\)",
        ),
        (
            template("<r>{{ m.reasoning_content }}</r>{{ m.content }}", PROMPT.replace(":", ":<r></r>")),
            [*chat("a?"), {"role": "assistant", "content": "A", "reasoning_content": "hm"}],
            "the reasoning of message 2",
        ),
    ],
)
def test_what_a_template_would_lose_is_refused_by_name(shown, source, record, lost):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: the chat template leaves out .*{lost}"):
        shown(source, chat("a?", "A"), record)


@pytest.mark.parametrize("arguments", [{"port": "Hull", "day": None}, '{"port":"Hull","day":null}'])
@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_a_call_keeps_its_nulls_and_is_the_same_as_json_text(shown, arguments, content):
    ((_, trained),) = shown(WITH_CALLS, [*chat("a?"), call(arguments, **content)])
    assert trained == 'tide{"port": "Hull", "day": null}$'


@pytest.mark.parametrize(
    "turn",
    [
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
        "{{ '' + m.content }}" + CALLS,
        "{{ m.content }}"
        + CALLS.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
    ],
)
def test_a_call_takes_the_form_that_its_template_needs(shown, turn):
    assert shown(template(turn), [*chat("a?"), call("{}", content=None)])[0][1] == "tide{}$"


def test_a_records_template_variables_come_before_the_jobs(shown):
    records = [chat("a?", "A"), {"messages": chat("a?", "A"), "chat_template_kwargs": '{"mood": "own"}'}]
    found = shown(
        "{{ mood }} {{ day }} " + template(), *records, chat_template_kwargs={"mood": "job", "day": 3}
    )
    assert [text[:6] for text, _ in found] == ["job 3 ", "own 3 "]


@pytest.mark.parametrize("is_in_files", [False, True])
def test_a_chat_with_tools_gets_the_template_named_for_them(shown, tmp_path, is_in_files):
    named = {
        "default": template(),
        "tool_use": "{{ tools[0].name + '|' if tools[0].name }}" + template().replace("|>", "|> "),
    }
    if is_in_files:
        (folder := tmp_path / "tokenizer" / "additional_chat_templates").mkdir(parents=True)
        (folder / "tool_use.jinja").write_text(named["tool_use"])
        (folder.parent / "chat_template.jinja").write_text(named["default"])
    source = "hidden" if is_in_files else [{"name": name, "template": text} for name, text in named.items()]

    found = shown(source, chat("a?", "A"), {"messages": chat("a?", "A"), "tools": [{"name": "tide"}]})

    assert [(text[:5], trained) for text, trained in found] == [("user:", "A$"), ("tide|", "A$")]


def test_a_token_of_a_turn_that_a_message_spells_stays_text(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer")
    config = json.loads((tmp_path / "tokenizer" / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {"290": {"content": "<think>", "special": True}}
    (tmp_path / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(config))
    said = chat("<|start|>assistant\ufdd1", "<think>Write <|end|>.")
    path = write_lines(tmp_path / "a.jsonl", [{"messages": said}])

    ((tokens, _),) = pieces(opened(path, tokenizer=folder).train)

    think = Tokenizer.load("", folder).id_of("<think>")
    assert [token for token in tokens if token >= START] == [START, END, START, think, END]
    assert examples(path, tokenizer=folder) == [
        (
            "<|start|>user\n<|start|>assistant\ufdd1<|end|>\n"
            "<|start|>assistant\n<think>Write <|end|>.<|end|>\n",
            "<think>Write <|end|>.<|end|>",
        )
    ]


def test_a_spelt_token_in_a_call_is_the_same_text_in_ascii_json(shown):
    source = WITH_CALLS.replace("tojson", "tojson(ensure_ascii=True)")
    assert shown(source, [*chat("a?"), call({"say": "<|end|>é"})])[0][1] == 'tide{"say": "$\\u00e9"}$'


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"text": "<|begin|>Tide.<|end|>"}, "<|begin|>Tide.$"),
        ({"text": "Tide.<|end|>\n"}, "<|begin|>Tide.$\n"),
        ({"prompt": "<|begin|>When? ", "completion": "Six.<|end|>"}, "<|begin|>When? Six.$"),
    ],
)
def test_a_start_or_end_token_is_not_added_twice(shown, record, text):
    assert shown(None, record)[0][0] == text


@pytest.mark.parametrize("start", ["", "{{ messages[0].role[:0] }}", "{{ 'Be an assistant.' if messages }}"])
def test_a_greeting_is_only_context(shown, start):
    messages = [{"role": "assistant", "content": "Hello."}, *chat("a?", "A")]
    assert [trained for _, trained in shown(start + template(), messages)] == ["A$"]


def test_answers_in_a_row_are_each_trained_on_alone_where_the_template_joins_them(shown):
    joining = (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}{{ m.content }}"
        "{{ ' and ' if not loop.last and loop.nextitem.role == m.role else '<|end|>' }}"
        "{% endif %}{% endfor %}"
    )
    messages = [*chat("a?", "One"), {"role": "assistant", "content": "Two"}]
    assert shown(joining, messages) == [("[a?]One$Two$", "One$Two$")]


@pytest.mark.parametrize("result", [{"deep": 2.5, "port": "Hull"}, [{"deep": 2.5}], 2.5, []])
@pytest.mark.parametrize("words", ["m.content | tojson", "m.content if m.content is string"])
def test_a_result_that_is_no_text_is_shown_once_as_json(shown, result, words):
    source = template("{{ (" + words + ") if m.role == 'tool' else m.content }}" + CALLS)
    messages = [*chat("a?"), call({}), {"role": "tool", "content": result}, chat("", "A")[1]]
    assert f"tool:{json.dumps(result)}$" in shown(source, messages)[0][0]


def test_an_end_token_that_json_text_escapes_stays_text(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [*chat("a?"), call('{"a": "\\u003c|end|>"}')]}])
    ((tokens, _),) = pieces(opened(path, tokenizer=write_tokenizer(tmp_path / "t", WITH_CALLS)).train)
    assert tokens.count(END) == 2


def test_holding_out_a_tail_keeps_the_examples_of_a_chat_together(tmp_path):
    records = [{"messages": chat(*(f"<r>.</r>{n}" for _ in range(10)))} for n in range(4)]
    path, folder = write_lines(tmp_path / "a.jsonl", records), write_tokenizer(tmp_path / "t", FORGETFUL)

    splits = opened(path, tokenizer=folder, eval_fraction=0.4)

    assert (len(pieces(splits.train)), len(pieces(splits.held_out))) == (15, 5)
