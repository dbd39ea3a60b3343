import pytest

from tests.hybrid.harness import MTP, plain_decoder

OTHER_DRAFTERS = ["auto", "ngram", "draft_model", "eagle3", "dflash"]
OTHER_DRAFTERS += ["mtp unpadded", "eagle3 unpadded", "dflash unpadded"]


@pytest.fixture(params=["mtp", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_DRAFTERS)])
def drafter(request, tiny_draft, tiny_heads):
    name, _, is_unpadded = request.param.partition(" ")
    configs = {
        "mtp": MTP,
        "auto": {"method": "auto"},
        "ngram": {"method": "ngram"},
        "draft_model": {"model": tiny_draft},
    }
    return (configs.get(name) or {"model": tiny_heads[name]}) | {"disable_padded_drafter_batch": bool(is_unpadded)}


@pytest.fixture(scope="session")
def plain(tiny_hybrid):
    return plain_decoder(tiny_hybrid)
