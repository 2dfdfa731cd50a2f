"""Answering one prompt on this machine, a token at a time. `decoding` has the batches."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import jax
from jax.sharding import Mesh

from meshwright.families import Family
from meshwright.hub import fetching
from meshwright.hub.chat_format import ChatFormats
from meshwright.hub.templates import ChatError
from meshwright.hub.tokenizer import Tokenizer
from meshwright.inference.decoding import Generator, Sampling, check_prompt
from meshwright.inference.load import SavedModel
from meshwright.inference.placement import Precision, mesh_for, target_for
from meshwright.inference.prompts import chat_prompt, plain_prompt
from meshwright.layers import Decoder
from meshwright.spec import InputError


def tokenizer_of(saved: SavedModel) -> Tokenizer:
    """Refuses a pretrained model's folder that has none."""
    if saved.tokenizer.is_bytes and saved.job is None:
        raise InputError(f"SOURCE: it has no {fetching.TOKENIZER}.")
    return saved.tokenizer


def prompt_tokens(saved: SavedModel, prompt: str, system: str | None, raw: bool) -> list[int]:
    tokenizer = tokenizer_of(saved)
    if raw or "default" not in tokenizer.templates:
        if system is not None:
            raise InputError("--system: this needs a chat template. Put the text in --prompt.")
        return plain_prompt(tokenizer, prompt)
    messages = [] if system is None else [{"role": "system", "content": system}]
    variables = saved.job.data.chat_template_kwargs if saved.job and saved.job.data else None
    chat_format = ChatFormats(tokenizer, datetime.now()).choose(False, variables)
    try:
        return chat_prompt(tokenizer, chat_format, [*messages, {"role": "user", "content": prompt}])
    except ChatError as error:
        raise InputError(f"--prompt: {error}") from None


def sampling_mesh(spec: Family) -> Mesh:
    """This host's accelerators, or its CPU as one device."""
    return mesh_for(spec, jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None])


def generate(
    model: Decoder, mesh: Mesh, prompt: Sequence[int], sampling: Sampling, precision: Precision = "f32"
) -> Iterator[int]:
    """Yields tokens. It ends after `max_tokens`, or at the last learnt position."""
    check_prompt("--prompt", model.architecture, prompt)
    generator, shown = Generator(model, target_for(mesh, precision), sampling, 1, len(prompt)), 0
    for (answer,) in generator.stream(model, [prompt], 0, [0], steps_in_a_call=1):
        yield from answer[shown:]
        shown = len(answer)
