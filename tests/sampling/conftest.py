import functools
import json

import pytest

from tests.sampling.engines import SCRIPTS, make_llm, token, write_reciter


@pytest.fixture(scope="session")
def drafters(tiny_model, tiny_draft, tiny_heads):
    """The `speculative_config` of each drafter, less its depth."""
    heads = {name: {"model": folder} for name, folder in tiny_heads.items()}
    return heads | {"ngram": {"method": "ngram"}, "draft": {"model": tiny_draft}, "twin": {"model": tiny_model}}


SLOW = [
    pytest.param(case, marks=pytest.mark.slow) for case in [("draft", 1), ("eagle3", 3), ("eagle", 3), ("dspark", 7)]
]


@pytest.fixture(params=[("ngram", 7), ("draft", 3), ("twin", 3), ("dflash", 7), *SLOW], ids="{0[0]}-{0[1]}".format)
def drafting(request, engine):
    """An engine for each drafter and depth that must leave a seed's text alone."""
    return engine(*request.param)


@pytest.fixture(scope="session")
def engine(tiny_model, drafters):
    @functools.cache
    def build(drafter, depth):
        return make_llm(tiny_model, drafters[drafter] | {"num_speculative_tokens": depth})

    return build


@pytest.fixture(scope="session")
def plain(tiny_model):
    return make_llm(tiny_model)


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A model that recites the scripts, and has a different end token in each of its files."""
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), SCRIPTS)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": token("!")}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [token("?")]}))
    return folder


@pytest.fixture(scope="session")
def reciting(reciter):
    """The reciter drafts for itself, so each round gives four tokens."""
    return make_llm(reciter, {"model": reciter, "num_speculative_tokens": 3})
