"""Every generated schema and pattern is compiled or refused, under a cap on time and memory."""

import json
import random
import time
import tracemalloc

import pytest

from jaxspec.grammar.expressions import Json, Regex
from tests.grammar.test_generated_schemas import random_schema
from tests.grammar.test_patterns import random_pattern
from tests.grammar.walks import compiled

# The cap on time only catches a loop that the budget does not count. Tracing memory slows a compile severalfold.
MAX_CPU_SECONDS = 120
MAX_BYTES = 500 * 2**20
COUNTS = [3, 40, 1000, 10**6]


def large_pattern(rng):
    return f"(?:{random_pattern(rng, 4)}){{0,{rng.choice(COUNTS)}}}{random_pattern(rng, 5)}"


def large_schema(rng):
    parts = [random_schema(rng, 4, exact=False), random_schema(rng, 3, exact=False)]
    items = {rng.choice(["anyOf", "allOf"]): parts}
    return json.dumps({"type": "array", "items": items, "maxItems": rng.choice(COUNTS)})


@pytest.mark.slow
@pytest.mark.parametrize(("expression", "generate"), [(Regex, large_pattern), (Json, large_schema)])
def test_a_large_input_is_compiled_or_refused_within_the_caps(expression, generate):
    rng, outcomes = random.Random(0), set()
    for source in [generate(rng) for _ in range(30)]:
        start = time.process_time()
        tracemalloc.start()
        try:
            compiled(expression(source))
            outcomes.add("compiled")
        except ValueError as error:
            outcomes.add("too large" if "too large" in str(error) else "refused")
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < MAX_BYTES and time.process_time() - start < MAX_CPU_SECONDS, source
    assert outcomes >= {"compiled", "too large"}
