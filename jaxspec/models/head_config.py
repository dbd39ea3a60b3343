"""The description of a head: a small drafter that works from the target's own hidden states."""

from dataclasses import dataclass
from typing import Literal

from jaxspec.models.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ModelConfig):
    """The inherited fields describe the head's own layers and RoPE; `vocab_size` is the target's."""

    method: Literal["eagle", "eagle3", "dflash", "dspark"]
    # Tap b is the residual stream entering the target's layer b. One past its last layer is its final, normed state.
    taps: tuple[int, ...]
    target_hidden_size: int
    draft_vocab_size: int | None = None  # a reduced vocabulary, whose ids in the target's are the weight `token_ids`
    has_embedding: bool = False  # if not, it borrows the target's; likewise the LM head
    has_lm_head: bool = False
    sliding_layers: tuple[int, ...] | None = None  # these look back only as far as `sliding_window`
    sliding_window: int | None = None

    # EAGLE and EAGLE-3
    has_fc: bool = True
    fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    # DFlash and DSpark
    block_size: int = 0
    mask_token_id: int = 0
    sample_from_anchor: bool = False  # row j of a block predicts the position after its own, so row 0 counts
    markov_rank: int = 0
    sliding_non_causal: bool = False  # if not, a row of a block sees no later row in a sliding layer

    @property
    def drafts_blocks(self) -> bool:
        return self.method in ("dflash", "dspark")

    @property
    def max_depth(self) -> int | None:
        """A block head does badly with a block larger than it was trained on."""
        return self.block_size - (not self.sample_from_anchor) if self.drafts_blocks else None

    def slides(self, layer: int) -> bool:
        return layer in (self.sliding_layers or ())

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Only what the head holds itself, not what it borrows."""
        hidden, tapped = self.hidden_size, len(self.taps) * self.target_hidden_size
        draft_vocab = self.draft_vocab_size or self.vocab_size
        shapes = {name: shape for name, shape in super().weight_shapes().items() if name.startswith("layers.")}
        if self.method == "eagle":
            del shapes["layers.0.attention_norm.weight"]
        if self.method == "eagle3":  # its first layer reads the embedding and the state side by side
            shapes["layers.0.attention.qkv.weight"] = (shapes["layers.0.attention.qkv.weight"][0], 2 * hidden)
        optional = [
            ("embed.weight", (self.vocab_size, hidden), self.has_embedding),
            ("head.weight", (draft_vocab, hidden), self.has_lm_head),
            ("token_ids", (draft_vocab,), self.draft_vocab_size is not None),
            ("fc.weight", (hidden, hidden + tapped if self.method == "eagle" else tapped), self.has_fc),
            ("fc.bias", (hidden,), self.fc_bias),
            ("input_norm.weight", (tapped,), self.norm_before_fc),
            *((f"fc_norm.{i}.weight", (self.target_hidden_size,), self.fc_norm) for i in range(len(self.taps))),
            ("hidden_norm.weight", (hidden,), self.method != "eagle"),
            ("norm.weight", (hidden,), self.method != "eagle"),
            ("markov_embed.weight", (self.vocab_size, self.markov_rank), self.markov_rank > 0),
            ("markov_head.weight", (draft_vocab, self.markov_rank), self.markov_rank > 0),
        ]
        return shapes | {name: shape for name, shape, present in optional if present}
