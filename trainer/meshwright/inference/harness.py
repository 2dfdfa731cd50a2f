"""A saved model behind lm-evaluation-harness's `LM` interface. It needs the `eval` extra.

It tokenizes, truncates and stops as the harness's own class for transformers does, so that scores compare.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from meshwright.checkpoint.host_agreement import agree
from meshwright.hub.chat_format import ChatFormats
from meshwright.hub.templates import ChatError
from meshwright.inference.decoding import Generator, Sampling, check_prompt, slots_for
from meshwright.inference.generate import tokenizer_of
from meshwright.inference.likelihood import Likelihoods
from meshwright.inference.load import SavedModel
from meshwright.inference.placement import power_of_two
from meshwright.layers import Decoder
from meshwright.ops import Target
from meshwright.spec import InputError

_USUAL_LENGTH = 2048
_SLOTS_ON_A_DEVICE, _MOST_ROWS_ON_A_DEVICE = 2**14, 64
_SHORTEST_PROMPTS = 128
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}
"""Settings for generation that are taken only at these values."""


class HarnessModel(TemplateLM):
    """Every host runs the harness on the same requests, and the mesh shares the work on each batch."""

    def __init__(
        self,
        saved: SavedModel,
        model: Decoder,
        target: Target,
        batch_size: int | None = None,
        template_variables: dict[str, Any] | None = None,
        max_length: int | None = None,
    ) -> None:
        super().__init__()
        self._model, self._target, self._batch_size = model, target, batch_size
        self._tokenizer, self._ends, self._variables = (
            tokenizer_of(saved),
            saved.end_tokens,
            template_variables,
        )
        self._formats, self._likelihoods = (
            ChatFormats(self._tokenizer),
            Likelihoods(model, target, batch_size),
        )
        trained_length = saved.job.data.sequence_length if saved.job and saved.job.data else 0
        self.max_length = max_length or max(saved.spec.max_length or 0, trained_length) or _USUAL_LENGTH
        """The default is what an export's `config.json` says."""

    @property
    def eot_token_id(self) -> int:
        """A model that was trained on bytes has no such token, and gets a line break."""
        end = self._tokenizer.id_of(self._tokenizer.special.get("eos_token", ""))
        return int(self._tokenizer.encode(["\n"])[0][-1]) if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.id_of(self._tokenizer.special.get("bos_token", ""))
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.digest

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        before = self._tokenizer.around[0]
        if add_special_tokens is None and before:
            add_special_tokens = not string.startswith(self._tokenizer.decode([self.prefix_token_id], True))
        return [*(before if add_special_tokens else ()), *self._tokenizer.encode([string])[0].tolist()]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            chat_format = self._formats.choose(False, self._variables)
            if add_generation_prompt:
                return chat_format.render(chat_history, None, prompting=True)
            # The last message is the start of an answer, so the text ends where that message does.
            last, mark = chat_history[-1], "ProbeEnd "
            text = chat_format.render(
                [*chat_history[:-1], last | {"content": last["content"] + mark}], None, False
            )
        except ChatError as error:
            others = [each for each in chat_history if each["role"] != "system"]
            if others != chat_history:  # The harness also tries again without the system message.
                return self.apply_chat_template(others, add_generation_prompt)
            raise InputError(f"--chat-template: {error}") from None
        return text.rpartition(mark)[0] if mark in text else text.rpartition(mark.strip())[0].rstrip()

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _texts, context, continuation in requests:
            if (room := self.max_length + 1 - len(continuation)) < 1:
                raise InputError(
                    f"--max-length: a choice has {len(continuation):,} tokens. Use that or more."
                )
            pairs.append((context[-room:] or [self.prefix_token_id], continuation))
        self._check([context + continuation[:-1] for context, continuation in pairs], [x for _, x in pairs])
        with tqdm(total=len(pairs), desc="Scoring", disable=None) as bar:
            return [*self._likelihoods(pairs, bar.update)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            [
                *get_rolling_token_windows(
                    self.tok_encode(each.args[0]), self.prefix_token_id, self.max_length, 1
                )
            ]
            for each in requests
        ]
        results = iter(
            self._loglikelihood_tokens([(None, *make_disjoint_window(x)) for own in windows for x in own])
        )
        return [sum(result[0] for result in itertools.islice(results, len(own))) for own in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        settings = [*map(_settings_of, requests)]
        prompts = [self._prompt(x, sampling) for x, (sampling, _) in zip(requests, settings, strict=True)]
        self._check(prompts, [])
        groups = collections.defaultdict[tuple[Sampling, tuple[str, ...]], list[int]](list)
        for number in sorted(range(len(requests)), key=lambda number: -len(prompts[number])):
            groups[settings[number]].append(number)
        # Groups that differ only in their stops share compiled programs.
        generator_for, texts = functools.cache(self._generator), dict[int, str]()
        with tqdm(total=len(requests), desc="Generating", disable=None) as bar:
            for (sampling, stops), left in groups.items():
                while left:
                    longest = max(power_of_two(len(prompts[left[0]])), _SHORTEST_PROMPTS)
                    generator = generator_for(sampling, longest, len(requests))
                    batch, left = left[: generator.rows], left[generator.rows :]
                    own = self._answers(generator, [prompts[number] for number in batch], batch, stops)
                    texts.update(zip(batch, own, strict=True))
                    bar.update(len(batch))
        return [texts[number] for number in range(len(requests))]

    def _prompt(self, request: Any, sampling: Sampling) -> list[int]:
        """It loses its beginning if the answer would not fit after it."""
        if (room := self.max_length - sampling.max_tokens) < 1:
            raise InputError(
                f"--max-length: {request.task_name} generates {sampling.max_tokens} tokens, and the limit is "
                f"{self.max_length}. Use {sampling.max_tokens + 1} or more."
            )
        return self.tok_encode(request.args[0])[-room:] or [self.prefix_token_id]

    def _generator(self, sampling: Sampling, longest: int, requests: int) -> Generator:
        slots = slots_for(self._model.architecture, longest, sampling.max_tokens)
        on_a_device = min(max(_SLOTS_ON_A_DEVICE // slots, 1), _MOST_ROWS_ON_A_DEVICE)
        rows = min(self._batch_size or on_a_device * self._target.layout.shards("batch"), requests)
        return Generator(self._model, self._target, sampling, rows, longest, self._ends)

    def _answers(
        self, generator: Generator, prompts: list[list[int]], numbers: list[int], stops: tuple[str, ...]
    ) -> list[str]:
        # A token has at least one byte. Two more keep the stop away from an edge that decodes differently.
        tail = 2 + max((len(stop.encode()) for stop in stops), default=0)

        def is_finished(answer: list[int]) -> bool:
            text = self._tokenizer.decode(answer[-tail:], with_special=True)
            return any(stop in text for stop in stops)

        answers = generator(self._model, prompts, 0, numbers, is_finished)
        ends = [*stops, self._tokenizer.special.get("eos_token", "")]
        return [postprocess_generated_text(self._tokenizer.decode(answer), ends, None) for answer in answers]

    def _check(self, inputs: list[list[int]], targets: list[list[int]]) -> None:
        """Hosts that had other requests would compute nonsense, or wait for each other for ever."""
        digest = hashlib.sha256(json.dumps([inputs, targets]).encode()).hexdigest()
        if agree("main", lambda: digest, lambda digests: len(set(digests)) > 1):
            raise InputError(
                "--tasks: the hosts made different requests. Seed the task's draws, or use one host."
            )
        for tokens in filter(None, inputs + targets):
            check_prompt("--tasks: in a request", self._model.architecture, tokens)


def _settings_of(request: Any) -> tuple[Sampling, tuple[str, ...]]:
    """How a request is to be generated, and the texts that stop it."""
    given = dict(normalize_gen_kwargs(request.args[1], DEFAULT_MAX_GEN_TOKS))
    sampling, stops = Sampling(given.pop("max_gen_toks")), tuple(filter(None, given.pop("until")))
    draws = {name: given.pop(name, None) for name in ("temperature", "top_p", "top_k")}
    if given.pop("do_sample"):
        sampling = dataclasses.replace(sampling, **{name: x for name, x in draws.items() if x is not None})
    for name, value in given.items():
        if value is not None and value != _WITHOUT_EFFECT.get(name):
            raise InputError(
                f"--tasks: {request.task_name} has {name}: {value} in its generation_kwargs. Only until, "
                "max_gen_toks, do_sample, temperature, top_p and top_k are supported."
            )
    return sampling, stops
