"""Answers `training.sample_prompts` from the train state, in memory that the step has left free."""

import functools
import itertools

import jax

from meshwright.checkpoint.host_agreement import agree
from meshwright.data import Splits
from meshwright.events import Notice, Report, Sampled
from meshwright.events.progress import Stage, mark, position
from meshwright.hardware.memory import host_memory
from meshwright.hub.chat_format import ChatFormat, ChatFormats
from meshwright.hub.pretrained import model_files
from meshwright.hub.templates import ChatError
from meshwright.hub.tokenizer import Tokenizer
from meshwright.inference.decoding import Generator, Sampling, bytes_of_row, check_prompt, slots_for
from meshwright.inference.prompts import answer_text, chat_prompt, end_tokens, plain_prompt
from meshwright.layers import Decoder
from meshwright.objectives.frozen import without_frozen
from meshwright.spec import InputError, JobSpec
from meshwright.training.program import Program
from meshwright.training.state import State

MAX_TOKENS = 128
"""In an answer."""
_KEY = "training.sample_prompts"
_ROWS_LOOKED_AT = 8


class Sampler:
    """Every host makes one, once the state is on the devices, and calls it at the same steps.

    It compiles now, so that a bad prompt fails at the start and not hours in.
    """

    def __init__(self, program: Program, splits: Splits, report: Report) -> None:
        self._program, self._report = program, report
        self._texts = list(program.spec.training.sample_prompts or ())
        self._tokenizer = Tokenizer(model_files(program.spec))
        self._ends = end_tokens(self._tokenizer)
        self._prompts = _prompts(program.spec, splits, self._tokenizer)
        model = without_frozen(program.model_in(program.states.abstract))
        for index, prompt in enumerate(self._prompts):
            check_prompt(f"{_KEY}[{index}]", model.architecture, prompt)
        self._generator = self._generator_that_fits(model)

    def __call__(self, step: int, state: State) -> None:
        """No step may be running. The state is only read."""
        if self._generator is None:
            return
        parts = itertools.count(position()[2] + 1)
        answers = self._generator(
            without_frozen(self._program.model_in(state)),
            self._prompts,
            step,
            note_progress=lambda: mark(Stage.EVALUATING, part=next(parts)),
        )
        texts = [
            answer_text(self._tokenizer, prompt, [token for token in answer if token not in self._ends])
            for prompt, answer in zip(self._prompts, answers, strict=True)
        ]
        if jax.process_index() == 0:
            self._report(Sampled(step, self._texts, texts))

    def _generator_that_fits(self, model: Decoder) -> Generator | None:
        program, longest = self._program, max(map(len, self._prompts))
        target, compile = program.sampling_target(), program.compile
        # Hosts must choose alike, whatever each one's compiler and allocator say.
        memory, shards = program.compile_step().memory_analysis(), target.layout.shards("batch")
        of_step = agree("main", lambda: memory.temp_size_in_bytes if memory else 0, min)
        room = max(of_step, agree("main", _free_bytes, min) // 2)
        of_row = bytes_of_row(model, target, slots_for(model.architecture, longest, MAX_TOKENS))
        # The states get a third of the step's memory, since the compiler may copy them.
        on_a_device = min(max(of_step // (3 * of_row or 1), 1), -(-len(self._prompts) // shards))
        for rows in dict.fromkeys([on_a_device * shards, shards]):
            generator = Generator(model, target, Sampling(MAX_TOKENS), rows, longest, self._ends, compile)
            if (needed := agree("main", functools.partial(getattr, generator, "peak_bytes"), max)) <= room:
                return generator
        self._report(
            Notice(
                f"{_KEY}: they are not answered, since that takes {needed / 2**30:.2f} GiB on a device and "
                f"{room / 2**30:.2f} can be spared. The longest has {longest:,} tokens. Use shorter ones."
            )
        )
        return None


def _free_bytes() -> int:
    """On this host's fullest device. CPU devices share the host's memory."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return host_memory().free // len(devices)
    figures = [device.memory_stats() or {} for device in devices]
    return min(each.get("bytes_limit", 0) - each.get("bytes_in_use", 0) for each in figures)


def _prompts(spec: JobSpec, splits: Splits, tokenizer: Tokenizer) -> list[list[int]]:
    assert spec.data is not None
    texts = spec.training.sample_prompts or ()
    if "default" in tokenizer.templates:
        chat_format = ChatFormats(tokenizer).choose(False, spec.data.chat_template_kwargs)
        if _trains_on_chats(splits, tokenizer, chat_format):
            try:
                return [chat_prompt(tokenizer, chat_format, [{"role": "user", "content": x}]) for x in texts]
            except ChatError as error:
                raise InputError(f"{_KEY}: {error}") from None
    return [plain_prompt(tokenizer, text) for text in texts]


def _trains_on_chats(splits: Splits, tokenizer: Tokenizer, chat_format: ChatFormat) -> bool:
    """Whether a source's first rows have what the template puts between a question and its answer.

    Going by the tokens also finds chats that were rendered or tokenized elsewhere.
    """
    question, answer = {"role": "user", "content": "ProbeA"}, {"role": "assistant", "content": "ProbeB"}
    try:
        texts = (
            chat_format.render([question], None, True),
            chat_format.render([question, answer], None, False),
        )
    except ChatError:
        texts = ("ProbeA" + chat_format.opening,) * 2
    prompted, answered = (text.rpartition("ProbeA")[2] for text in texts)
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompted, answered, strict=False))
    # Decoding may add or drop spaces beside a special token.
    between = "".join(character for character, _ in shared if not character.isspace())
    return any(
        between in "".join(tokenizer.decode(row.tokens.tolist(), with_special=True).split())
        for source in splits.train_sources
        for row in source.read(range(min(len(source), _ROWS_LOOKED_AT)))
    )
