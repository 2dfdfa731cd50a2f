"""Seeded chats in which every text is unique, so that a search for it says where a template has put it."""

import itertools
import random

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Does the {name} thing.",
            "parameters": {
                "type": "object",
                "properties": {
                    "place": {"type": "string", "description": "Where."},
                    "count": {"type": "integer", "description": "How many."},
                },
                "required": ["place"],
            },
        },
    }
    for name in ("ring_bell", "light_lamp")
]

FEATURES = ("system", "reasoning", "tools", "unusual")


def random_chat(seed, features):
    """A record. What is `unusual` is what many templates have no place for, such as two calls at once."""
    draw, numbers = random.Random(seed), itertools.count(100)
    reasoning = draw.choice(["reasoning_content", "reasoning_content", "thinking", "tags"])

    def words():
        return f"W{next(numbers)}x {draw.choice(['café', 'and so', '1 + 1', 'the sea'])} W{next(numbers)}x"

    def answer(content):
        message = {"role": "assistant", "content": content}
        if "reasoning" not in features or draw.random() < 0.2:
            return message
        if reasoning == "tags":
            return message | {"content": f"<think>\n{words()}\n</think>\n\n{content or ''}"}
        return message | {reasoning: words()}

    def call():
        arguments = {"place": words(), "count": draw.randrange(1, 9)}
        function = {"name": draw.choice(TOOLS)["function"]["name"], "arguments": arguments}
        return {"id": f"call{next(numbers):05d}", "type": "function", "function": function}

    messages = [{"role": "system", "content": words()}] if "system" in features else []
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": words()})
        for _ in range(draw.randint(0, 2) if "tools" in features else 0):
            is_unusual = "unusual" in features
            calls = [call() for _ in range(draw.randint(1, 2) if is_unusual else 1)]
            messages.append(
                answer(draw.choice(["", None, words()]) if is_unusual else "") | {"tool_calls": calls}
            )
            messages += [
                {"role": "tool", "tool_call_id": x["id"], "name": x["function"]["name"], "content": words()}
                for x in calls
            ]
        messages.append(answer(words()))
    record = {"messages": messages} | ({"tools": TOOLS} if "tools" in features else {})
    if "reasoning" in features and draw.random() < 0.5:
        record["chat_template_kwargs"] = {"enable_thinking": True}
    return record


def random_chats(count, seed=0):
    """Each with its features, which go through all combinations."""
    combinations = [
        {name for name, is_on in zip(FEATURES, flags, strict=True) if is_on}
        for flags in itertools.product((False, True), repeat=len(FEATURES))
        if flags[2] or not flags[3]
    ]
    chosen = itertools.islice(itertools.cycle(combinations), count)
    return [(random_chat(f"{seed} {number}", features), features) for number, features in enumerate(chosen)]
