"""Where a draft came from. This is plain Python, because the host reads it too."""

import enum


class DraftSource(enum.IntEnum):
    LEARNED = 0  # a head or a draft model
    HISTORY = 1  # the request's own prompt and output
    PREDICTION = 2  # the user's `prediction`
    SIBLING = 3  # another sample of the same prompt
    STORE = 4  # the outputs of earlier requests
    GRAMMAR = 5  # text that the request's grammar expects
