"""Turns the tokens of one sample into the parts of its reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxspec.replies.parser import Reply, ReplyParser
from jaxspec.text.detokenizer import Detokenizer


@dataclass
class ReplyReader:
    """It has a detokenizer of its own, because a delimiter may be a special token that the sample's text leaves out."""

    detokenizer: Detokenizer
    parser: ReplyParser

    def read(self, tokens: Sequence[int], *, is_last: bool, ends_on_stop_string: bool) -> Reply:
        for count, token in enumerate(tokens, 1):
            self.detokenizer.push(token, check_stop=ends_on_stop_string and count == len(tokens))
        if is_last:
            self.detokenizer.finish()
        return self.parser.feed(self.detokenizer.take_text(), is_last=is_last)
