"""The grammars of guided_decoding.py and serve.py. Without torch, their process starts fast."""

import time

import llguidance
import llguidance.numpy
import numpy as np
from numpy.typing import NDArray

START = -1


def new_matcher(tokenizer: llguidance.LLTokenizer, schema: str) -> llguidance.LLMatcher:
    spacing = {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=spacing)
    if problem := llguidance.LLMatcher.validate_grammar(grammar, tokenizer):
        raise ValueError(f"llguidance cannot follow the schema: {problem}")
    return llguidance.LLMatcher(tokenizer, grammar)


class Guide:
    """Follows a batch of JSON documents, and says which tokens may come next in each."""

    def __init__(self, tokenizer_json: str, vocabulary: int, end: int, schema: str, batch: int):
        tokenizer = llguidance.LLTokenizer(tokenizer_json, n_vocab=vocabulary, eos_token=end)
        self.matchers = [new_matcher(tokenizer, schema) for _ in range(batch)]
        self.count, self.first, self.last = 0, 0.0, 0.0

    def fill(self, tokens: NDArray[np.int64], out: NDArray[np.int32]) -> None:
        """Takes each row's latest token, or START, and sets the bits of those that may follow."""
        now = time.perf_counter()
        for row, (matcher, token) in enumerate(zip(self.matchers, tokens.tolist(), strict=True)):
            if token == START:
                matcher.reset()
                self.count, self.first = 0, now
            elif not matcher.is_stopped():
                matcher.consume_token(token)
                self.count, self.last = self.count + 1, now
            llguidance.numpy.fill_next_token_bitmask(matcher, out, row)
            if matcher.is_error():
                raise ValueError(matcher.get_error())

    def tokens_a_second(self) -> float:
        """Since START, not counting the padding after a document's end."""
        return self.count / (self.last - self.first)


class Guides:
    """Follows documents that come and go. A new process catches up from the tokens it is fed."""

    def __init__(self, tokenizer_json: str, vocabulary: int, end: int):
        self.tokenizer = llguidance.LLTokenizer(tokenizer_json, n_vocab=vocabulary, eos_token=end)
        # By request: its matcher, and how many tokens that has had.
        self.known: dict[int, tuple[llguidance.LLMatcher, int]] = {}

    def check(self, schema: str) -> None:
        new_matcher(self.tokenizer, schema)

    def fill(
        self, documents: list[tuple[int, str, list[int]]], out: tuple[NDArray[np.int32], ...]
    ) -> None:
        """For each document, sets the bits of the tokens that may follow, or says that none can."""
        (mask, stuck), known, self.known = out, self.known, {}
        for row, (key, schema, tokens) in enumerate(documents):
            matcher, count = known.get(key) or (new_matcher(self.tokenizer, schema), 0)
            matcher.consume_tokens(tokens[count:])
            llguidance.numpy.fill_next_token_bitmask(matcher, mask, row)
            stuck[row], self.known[key] = matcher.is_error(), (matcher, len(tokens))
