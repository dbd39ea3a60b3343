"""Decides whether a value that is written for one branch of `oneOf` could match another branch as well.

If none can, `oneOf` means the same as `anyOf`. The test may find an overlap where there is none, but never misses one.
"""

from jaxspec.grammar.constraints import Constraints, Schemas, type_of
from jaxspec.grammar.schemas import Case, cases

MAX_DEPTH = 3  # How far into two values to look for a difference.


def check_one_of(case: Case, ours: Constraints) -> None:
    for schema, rival in case.rivals:
        if any(_may_match(ours, Constraints(other.schemas, wide=True), MAX_DEPTH) for other in cases([rival])):
            schema.refuse("oneOf", f"a value could match both {rival.path} and another branch; use anyOf to allow that")


def _parts_may_match(ours: Schemas, theirs: Schemas, depth: int) -> bool:
    return depth == 0 or any(
        _may_match(Constraints(our.schemas), Constraints(their.schemas, wide=True), depth - 1)
        for our in cases(ours)
        for their in cases(theirs)
    )


def _may_match(ours: Constraints, theirs: Constraints, depth: int) -> bool:
    types = ours.types & theirs.types
    return (
        ("object" in types and _objects_may_match(ours, theirs, depth))
        or ("array" in types and _arrays_may_match(ours, theirs, depth))
        or _scalars_may_match(ours, theirs, types - {"object", "array"})
    )


def _scalars_may_match(ours: Constraints, theirs: Constraints, types: frozenset[str]) -> bool:
    if not types:
        return False
    if ours.scalars is not None and theirs.scalars is not None:
        return not {(type_of(x), x) for x in ours.scalars}.isdisjoint((type_of(x), x) for x in theirs.scalars)
    if ours.scalars is not None:
        return any(map(theirs.allows_scalar, ours.scalars))
    if theirs.scalars is not None:
        return any(map(ours.allows_scalar, theirs.scalars))
    return (
        not types.isdisjoint({"null", "boolean"})
        or ("integer" in types and not (_is_below(ours, theirs) or _is_below(theirs, ours)))
        or ("string" in types and bool(ours.strings & theirs.strings))
    )


def _is_below(first: Constraints, second: Constraints) -> bool:
    return any(
        high.value < low.value or (high.value == low.value and (high.is_exclusive or low.is_exclusive))
        for high in first.bounds[1]
        for low in second.bounds[0]
    )


def _arrays_may_match(ours: Constraints, theirs: Constraints, depth: int) -> bool:
    ranges = ours.count_range("items"), theirs.count_range("items")
    least = max(least for least, _ in ranges)
    if any(most is not None and most < least for _, most in ranges):
        return False
    certain = min(least, 1 + max(ours.num_prefix_items, theirs.num_prefix_items))
    return all(_parts_may_match(ours.item(index), theirs.item(index), depth) for index in range(certain))


def _objects_may_match(ours: Constraints, theirs: Constraints, depth: int) -> bool:
    for name in ours.required | theirs.required:
        if name not in ours.names and not any(name in names for names, _ in ours.other_properties()):
            return False
        if not _parts_may_match(ours.value_of(name), theirs.value_of(name), depth):
            return False
    return True
