"""A small Hugging Face tokenizer, and chat templates in the styles that models use."""

import json

from meshwright.hub.tokenizer import byte_tokenizer_files
from meshwright.spec.model import parse_model

MERGES = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["Ċ", "Ċ"], ["Ġ", "a"], ["i", "n"]]
START, END, BEGIN = range(256 + len(MERGES), 259 + len(MERGES))
SIZE = BEGIN + 1

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "plain": CHATML,
    "marked": CHATML.replace(
        "{{ m.content }}<|end|>\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}",
    ),
    "the last answer thinks": CHATML.replace(
        "{{ m.content }}",
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}",
    ),
    "the last question has the rules": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "[{{ 'Be brief. ' if loop.revindex <= 2 and loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}

CHAT = [
    {"role": "user", "content": "the sum of 1 and 1?"},
    {"role": "assistant", "content": "two"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "in the café, 4"},
]


def model_with(**keys):
    return parse_model(keys)


def write_tokenizer(folder, template=CHATML):
    """Byte-level BPE that puts `<|begin|>` before a text, and ends one with `<|end|>`."""
    description = json.loads(byte_tokenizer_files()["tokenizer.json"])
    description["model"]["vocab"] |= {"".join(pair): 256 + i for i, pair in enumerate(MERGES)}
    description["model"]["merges"] = MERGES
    description["pre_tokenizer"]["use_regex"] = True
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": number, "content": text, "special": True, **flags}
        for number, text in ((START, "<|start|>"), (END, "<|end|>"), (BEGIN, "<|begin|>"))
    ]
    single = [{"SpecialToken": {"id": "<|begin|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    description["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|begin|>": {"id": "<|begin|>", "ids": [BEGIN], "tokens": ["<|begin|>"]}},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin|>",
        "eos_token": "<|end|>",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return str(folder)


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def chats(count):
    """Of one to three turns, with prompts and answers of uneven length."""
    return [
        {
            "messages": [
                {"role": role, "content": f"{n * turn} " * (1 + (n + turn + len(role)) % 3)}
                for turn in range(1 + n % 3)
                for role in ("user", "assistant")
            ]
        }
        for n in range(count)
    ]
