"""Reads compiled grammars on the device. `grammar/tables.py` describes the tables, and reads them on the host."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.grammar.tables import DEAD, END, MAX_CLASSES, MAX_DEPTH, MAX_POPS, MAX_PUSHES, MAX_STATES, STATE_BITS

STACK_SIZE = MAX_DEPTH + MAX_PUSHES


class Layouts(NamedTuple):
    """Where each array of a grammar starts in the pool, and the width of its table."""

    class_of: Int[Array, "rows"]
    table: Int[Array, "rows"]
    pushes: Int[Array, "rows"]
    hints: Int[Array, "rows"]
    num_classes: Int[Array, "rows"]


class Positions(NamedTuple):
    """The state is `DEAD` without a grammar, and after a draft that broke the grammar. Nothing is masked there."""

    state: Int[Array, "*rows"]
    stack: Int[Array, "*rows stack"]  # innermost first, and padded with DEAD


class Grammars(NamedTuple):
    """The tables of all grammars in use, and each slot's place in them. A new grammar therefore changes no shape."""

    pool: Int[Array, "words"]
    layouts: Layouts
    positions: Positions

    def cursor(self, slots: Int[Array, "rows"], stop_ids: Int[Array, "rows stops"], vocab_size: int) -> "Cursor":
        layouts, (state, stack) = jax.tree.map(lambda x: x.at[slots].get(mode="clip"), (self.layouts, self.positions))
        classes = jax.vmap(lambda start: lax.dynamic_slice(self.pool, [start], [vocab_size]))(layouts.class_of)
        stops = classes.astype(jnp.int16).at[jnp.arange(len(slots))[:, None], stop_ids]
        classes = stops.set(END, mode="drop", wrap_negative_indices=False)
        return Cursor(self.pool, layouts, classes, Positions(state[:, None], stack[:, None]))


class Cursor(NamedTuple):
    """The grammars of a step's rows, at one or more positions of each row's text."""

    pool: Int[Array, "words"]
    layouts: Layouts
    classes: Int[Array, "rows vocab"]  # the class of each token, which is END for the row's stop ids
    positions: Positions  # of shape [rows, width]

    @property
    def is_active(self) -> Bool[Array, "rows width"]:
        return self.positions.state != DEAD

    def mask(
        self, logits: Float[Array, "rows width ids"], ids: Int[Array, "ids"] | None = None
    ) -> Float[Array, "rows width ids"]:
        """Sets the logits of forbidden tokens to -inf. `ids` are the target's ids for a reduced vocabulary."""
        entries, _ = self._look_up(jnp.arange(MAX_CLASSES))
        # Without the barrier, XLA may repeat the lookup for every token instead of once for each class.
        allowed = lax.optimization_barrier((entries != DEAD) | ~self.is_active[..., None])
        classes = self.classes[:, : logits.shape[-1]] if ids is None else self.classes[:, ids]
        return jnp.where(jnp.take_along_axis(allowed, classes[:, None], axis=-1, mode="clip"), logits, -jnp.inf)

    def after(self, tokens: Int[Array, "rows width"]) -> "Cursor":
        """Advances each position by its own token. A forbidden or missing token leads to `DEAD`."""
        classes = jnp.where(tokens >= 0, jnp.take_along_axis(self.classes, tokens, axis=1, mode="clip"), DEAD)
        entry, num_pops = self._look_up(classes[..., None])
        pushed = self._read(self.layouts.pushes, (entry >> STATE_BITS) * MAX_PUSHES + jnp.arange(MAX_PUSHES))
        num_pushes, index = (pushed != DEAD).sum(axis=-1, keepdims=True), jnp.arange(STACK_SIZE)
        sources = jnp.where(index < num_pushes, index, MAX_PUSHES + index - num_pushes + num_pops)
        both = jnp.concatenate([pushed, self.positions.stack], axis=-1)
        stack = jnp.take_along_axis(both, sources, axis=-1, mode="fill", fill_value=DEAD)
        return self._replace(positions=Positions(entry[..., 0] % MAX_STATES, stack))

    def along(self, drafts: Int[Array, "rows depth"]) -> "Cursor":
        """This position, and the one after each draft. Each has its own stack, so a rejected draft needs no undoing."""
        cursors = [self]
        for i in range(drafts.shape[1]):
            cursors.append(cursors[-1].after(drafts[:, i : i + 1]))
        positions = jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *(c.positions for c in cursors))
        return self._replace(positions=positions)

    def hints(self) -> tuple[Int[Array, "rows width"], Int[Array, "rows width"]]:
        """The token for the text that the grammar forces, and its guess at the next token. -1 means none."""
        hints = self._read(self.layouts.hints, 2 * self.positions.state[..., None] + jnp.arange(2))
        hints = jnp.where(self.is_active[..., None], hints, -1)
        return hints[..., 0], hints[..., 1]

    def _look_up(self, classes: Int[Array, "*shape"]) -> tuple[Array, Array]:
        """For each position and class, the entry of the table that its pops lead to, and the number of those pops."""
        state, stack = self.positions

        def read_table(states: Array, classes: Array) -> Array:
            return self._read(self.layouts.table, states[..., None] * self.layouts.num_classes[:, None, None] + classes)

        entries, num_pops = read_table(state, classes), jnp.int32(0)
        for level in range(MAX_POPS):
            pops = entries < 0
            entries, num_pops = jnp.where(pops, read_table(stack[..., level], -entries), entries), num_pops + pops
        depth = (stack != DEAD).sum(axis=-1, keepdims=True) - num_pops
        too_deep = (entries >= MAX_STATES) & (depth >= MAX_DEPTH)
        return jnp.where((entries > 0) & ~too_deep & self.is_active[..., None], entries, DEAD), num_pops

    def _read(self, starts: Int[Array, "rows"], offsets: Int[Array, "rows width count"]) -> Array:
        return self.pool.at[starts[:, None, None] + offsets].get(mode="clip", wrap_negative_indices=False)
