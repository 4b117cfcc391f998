"""Turn a query into token ids, items and positions, without decoding a pixel."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from epd.config import Config
from epd.engine.sampling.grammar import Vocabulary
from epd.errors import (
    ConfigError,
    EmbeddingMismatch,
    HandoverError,
    KvMismatch,
    ModelError,
    RequestError,
)
from epd.frontend.answer import TextOptions
from epd.frontend.defaults import Defaults, too_long
from epd.frontend.grammar_sandbox import GrammarSandbox
from epd.frontend.grammars import grammar_of
from epd.frontend.markup import Markup
from epd.frontend.parsers.registry import Parsers
from epd.frontend.prompt_jobs import (
    Tokenized,
    check_length,
    prompt_tokenizer,
    tokenize,
    without_files,
)
from epd.frontend.query import Chat, Query, Text, Thinking, Tokens
from epd.frontend.spans import locate, locate_handed_over, unplaced
from epd.frontend.template import Template
from epd.frontend.tokenizer import Filling
from epd.media.guard import Guard
from epd.media.hashing import adapted_hash
from epd.media.items import Item, Items
from epd.models.family import Family
from epd.models.mrope import mrope_positions
from epd.protocol.handover import DisaggregatedParams
from epd.protocol.lora import digest_of, tower_digest_of
from epd.protocol.media import MediaOptions
from epd.protocol.prompt import Prompt
from epd.protocol.sampling import Sampling
from epd.sandbox.limits import Lane
from epd.sandbox.pool import Sandbox

_SHORT_TEXT = 20_000  # characters; a prompt with fewer waits behind no longer one


@dataclass(frozen=True, slots=True)
class Plan:
    prompt: Prompt
    sampling: Sampling
    params: DisaggregatedParams  # the query's own, with hashes and positions filled in
    media: dict[str, Item]  # by mm_hash; lacks the items that come as embeddings
    text_options: TextOptions


class Planner:
    def __init__(self, family: Family, config: Config) -> None:
        try:
            _check_options(family, config.mm_processor_kwargs)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        self.tokenizer = family.checkpoint.shared_tokenizer
        self.vocabulary = Vocabulary(family.checkpoint, family.decoder.vocab_size)
        self.template = Template(family, config.chat_template)
        self._template_defaults = config.default_chat_template_kwargs
        if reserved := self._template_defaults.keys() & self.template.reserved:
            raise ConfigError(f"default_chat_template_kwargs may not set {min(reserved)}.")
        self.parsers = Parsers.choose(
            config, self.template.source, self.template.shows_tools, self.tokenizer
        )
        self.items = Items(family, config, Guard(config))
        self.defaults = Defaults(family, config)
        self.family = family
        self._options = config.mm_processor_kwargs
        self.markup = Markup.of(family, self.template, self.tokenizer)
        vocabulary = self.tokenizer.get_vocab()
        if missing := [token for token in family.placeholders if token not in vocabulary]:
            raise ModelError(f"{family.checkpoint.name}: tokenizer.json has no token {missing[0]}.")
        self._placeholder_ids = frozenset(vocabulary[token] for token in family.placeholders)
        self._longest_token = max(map(len, vocabulary))
        self._new_tokenizer = partial(
            prompt_tokenizer, family, config.chat_template, self.parsers, self.markup
        )
        self.text_sandbox = Sandbox(self._new_tokenizer, config.sandbox_limits)
        self.grammars = GrammarSandbox(self.vocabulary, config.sandbox_limits)
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._framing_ids = self._special.keys() - self.markup.tokens.keys()
        self._eos_ids = family.checkpoint.eos_token_ids()

    def warm_up(self) -> None:
        """Start the sandboxes in the background, so that the first request need not."""
        self.text_sandbox.warm_up()
        if not self.items.text_only:
            self.items.sandbox.warm_up()

    def close(self) -> None:
        self.text_sandbox.close()
        self.grammars.close()
        self.items.sandbox.close()

    async def plan(self, query: Query, context: int) -> Plan:
        _check_lora(query)
        query = self._with_template_defaults(query)
        grammar = query.grammar
        if (structured := query.sampling.structured_outputs) is not None:
            grammar = await self.grammars.compile(
                partial(grammar_of, dict(structured)), "structured_outputs"
            )
        prompt, media = await self.prompt(query, context)
        if not prompt.token_ids:
            raise RequestError("The prompt is empty.", _param(query))
        thought = self.parsers.thought
        thought = thought.after(prompt.token_ids, self._framing_ids) if thought else None
        if thought and grammar:
            grammar = await self.grammars.after_thought(
                thought, grammar, self._eos_ids, _may_think(query)
            )
        sampling = self.defaults.complete(query.sampling, grammar, prompt, context, _param(query))
        params = query.params or DisaggregatedParams()
        lora = tower_digest_of(query.lora) if prompt.items else None  # prefill adds the KV's
        params = replace(params, multimodal_hashes=prompt.hashes, lora_digest=lora)
        if self.family.decoder.uses_mrope and prompt.items:
            params = await asyncio.to_thread(_with_positions, params, prompt, query)
        options = TextOptions(None if query.raw_output else thought, self._skipped_ids(query))
        return Plan(prompt, sampling, params, media, options)

    async def prompt(self, query: Query, context: int) -> tuple[Prompt, dict[str, Item]]:
        written, param = self._with_template_defaults(query).prompt, _param(query)
        _check_options(self.family, query.media_options)
        # Text that would not fit even as the longest tokens is refused before it is tokenised.
        if (characters := _characters(written)) > context * self._longest_token:
            raise too_long(context, f"its text, {characters:,} characters, is far longer", param)
        planned = await self.items.plan(written.sources, query.media_options.over(self._options))
        items = [item for pages in planned for item in pages]
        if isinstance(written, Chat):
            written = written.with_pages([len(pages) for pages in planned])
        if lora := tower_digest_of(query.lora):
            items = [_adapted(item, lora) for item in items]
        if isinstance(written, Tokens):
            await asyncio.sleep(0)  # a body may hold 128 prompts, and streams run between them
            check_length(len(written.ids), context, param)
            self.defaults.check_tokens(written.ids, param)
            tokens = Tokenized.of(list(map(int, written.ids)), self._placeholder_ids)
        else:
            _check_room(items, context, param)
            kind = "long" if characters > _SHORT_TEXT else "short"
            tokens = await self.text_sandbox.run(
                Lane(kind, f"{param}: rendering and tokenising the prompt", param),
                tokenize,
                without_files(written),
                [Filling(n, item.modality, item.plan.text) for n, item in enumerate(items)],
                self._placeholder_ids,
                context,
            )
            items = [items[number] for number in tokens.order]
        if tokens.ids:  # a tokenizer may have more tokens than the model has embeddings
            self.defaults.check_tokens([tokens.highest], param)
        media = {item.mm_hash: item for item in items}
        if isinstance(written, Tokens) and query.params and query.params.multimodal_hashes:
            located = locate_handed_over(query.params, media, tokens.places)
        else:
            located = locate([unplaced(item) for item in items], tokens.places)
        return Prompt(tokens.ids, located, query.cache_salt, digest_of(query.lora)), media

    def _with_template_defaults(self, query: Query) -> Query:
        if not (self._template_defaults and isinstance(chat := query.prompt, Chat)):
            return query
        variables = {**self._template_defaults, **chat.template_variables}
        return replace(query, prompt=replace(chat, template_variables=variables))

    def _skipped_ids(self, query: Query) -> frozenset[int] | None:
        if not query.tool_markers or not query.sampling.skip_special_tokens:
            return None
        return frozenset(i for i, text in self._special.items() if text not in query.tool_markers)


def _check_options(family: Family, options: MediaOptions) -> None:
    for modality in ("image", "video"):
        family.check_options(options.of(modality))


def _adapted(item: Item, lora: str) -> Item:
    """The hash of an item that was handed over covers its adapter already."""
    return replace(item, mm_hash=adapted_hash(item.mm_hash, lora)) if item.decode else item


def _check_lora(query: Query) -> None:
    """KV belongs to one adapter. Embeddings do only if that adapter touches the tower."""
    if not (params := query.params):
        return
    own, what = digest_of(query.lora), "KV is"
    suitable = [own]
    if params.request_type != "generation_only":
        suitable, what = [own, tower_digest_of(query.lora)], "embeddings are"
        if not params.multimodal_hashes:
            return
    if params.lora_digest not in suitable:
        theirs, ours = (
            f"the LoRA adapter {d}" if d else "the base model" for d in (params.lora_digest, own)
        )
        error = KvMismatch if params.request_type == "generation_only" else EmbeddingMismatch
        raise error(f"The {what} of {theirs}, but the request is for {ours}.")


def _may_think(query: Query) -> bool:
    """A prompt of token ids may be a conversation that an earlier stage has rendered."""
    return query.prompt.may_think if isinstance(query.prompt, Chat) else not query.raw_output


def _param(query: Query) -> str:
    return "messages" if isinstance(query.prompt, Chat) else "prompt"


def _characters(prompt: Chat | Text | Tokens) -> int:
    if isinstance(prompt, Chat):
        parts = [part for message in prompt.messages for part in (" ", *message.content)]
        rest = [m.tool_calls for m in prompt.messages if m.tool_calls], prompt.tools or ""
        thoughts = [part.text for part in parts if isinstance(part, Thinking)]
        thoughts += [message.reasoning or "" for message in prompt.messages]
        return sum(len(part) for part in (*parts, *thoughts, str(rest)) if isinstance(part, str))
    return len(prompt.text if isinstance(prompt, Text) else prompt.ids)


def _check_room(items: Sequence[Item], context: int, param: str) -> None:
    """Refuse media far beyond the context. A smaller excess gets a fuller error, later."""
    if (tokens := sum(sum(item.plan.part_tokens) for item in items)) > max(4 * context, 1 << 16):
        cause = f"it has {tokens:,} tokens of media. Send less, or lower max_pixels or fps"
        raise too_long(context, cause, param)


def _with_positions(
    params: DisaggregatedParams, prompt: Prompt, query: Query
) -> DisaggregatedParams:
    """Add the MRoPE positions. Given ones must match, or wrong KV would enter the caches."""
    if params.request_type == "generation_only" and isinstance(query.prompt, Tokens):
        return params  # decode checks the given delta against the KV handle's digest
    ids, delta = mrope_positions(prompt)
    given = params.mrope_position_ids, params.mrope_position_deltas
    if isinstance(query.prompt, Tokens) and given not in ((None, None), (ids, delta)):
        raise HandoverError("The params' MRoPE positions are not those of these prompt_token_ids.")
    return replace(params, mrope_position_ids=ids, mrope_position_deltas=delta)
