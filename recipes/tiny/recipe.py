"""The family's shapes, and how long each part trains."""

from dataclasses import dataclass, replace

from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.llama import Llama
from jaxspec.models.qwen3_5 import Qwen35
from jaxspec.specs.recurrent import DeltaCache
from jaxspec.training.draft_net import net_config
from jaxspec.training.settings import Settings

VOCAB_SIZE = 1024
DRAFT_NETS = {
    "eagle3": Settings(method="eagle3", depth=3, draft_vocab_size=896),
    "dflash": Settings(method="dflash", depth=7, layers=3),
}
TRAINING_DEPTHS = {"eagle3": 4, "dflash": 7}
PEAK_RATES = {"target": 2e-3, "draft": 4e-3, "eagle3": 3e-3, "dflash": 2e-3, "hybrid": 3e-3}
TIME_SHARES = {"target": 28, "draft": 8, "texts": 12, "eagle3": 32, "dflash": 26, "hybrid": 45}

# The draft networks' training texts alternate between this many tokens of source and this many of the target's output.
SEGMENT_TOKENS = 64
PROMPT_TOKENS, ANSWER_TOKENS = 64, 32


@dataclass(frozen=True)
class Recipe:
    target: Llama
    draft: Llama
    hybrid: Qwen35
    file_stride: int  # Only every nth source file is read, which shortens a trial run.
    steps: dict[str, int]
    model_batch: tuple[int, int]  # A batch's shape is (rows, width).
    hybrid_batch: tuple[int, int]
    net_batch: tuple[int, int]
    text_rows: int  # This many of the draft networks' training texts are generated at once.
    candidates: int  # This many held-out prompts are answered, and the least repetitive `held_out` of them are kept.
    held_out: int

    def draft_net(self, name: str) -> DraftNetConfig:
        return net_config(self.target, DRAFT_NETS[name])

    def config(self, name: str) -> Llama | Qwen35 | DraftNetConfig:
        return self.draft_net(name) if name in DRAFT_NETS else getattr(self, name)


_TARGET = Llama(
    vocab_size=VOCAB_SIZE,
    hidden_size=256,
    intermediate_size=768,
    num_layers=6,
    num_heads=4,
    num_kv_heads=4,
    head_dim=64,
    max_positions=1024,
)

# Its head sizes are those of the published models, which the Pallas kernels are written for.
_HYBRID = Qwen35(
    vocab_size=VOCAB_SIZE,
    hidden_size=256,
    intermediate_size=384,
    num_layers=3,
    num_heads=2,
    num_kv_heads=1,
    head_dim=256,
    max_positions=1024,
    rms_norm_eps=1e-6,
    qk_norm=True,
    rotary_dim=64,
    has_gate=True,
    norms_add_one=True,
    attention_layers=(2,),
    recurrent=DeltaCache(key_heads=2, value_heads=4, key_dim=128, value_dim=128, taps=4),
    mtp_layers=1,
)

FULL = Recipe(
    target=_TARGET,
    draft=replace(_TARGET, hidden_size=128, intermediate_size=384, num_layers=2),
    hybrid=_HYBRID,
    file_stride=1,
    steps={"target": 4000, "draft": 3000, "texts": 16, "eagle3": 9000, "dflash": 7000, "hybrid": 3000},
    model_batch=(8, 1024),
    hybrid_batch=(16, 1024),
    net_batch=(16, 512),
    text_rows=1024,
    candidates=512,
    held_out=48,
)

QUICK = Recipe(
    target=replace(_TARGET, hidden_size=64, intermediate_size=128, num_layers=2),
    draft=replace(_TARGET, hidden_size=32, intermediate_size=64, num_layers=1),
    hybrid=replace(_HYBRID, hidden_size=64, head_dim=64, rotary_dim=16, recurrent=DeltaCache(1, 2, 32, 32, 4)),
    file_stride=8,
    steps={"target": 700, "draft": 60, "texts": 6, "eagle3": 250, "dflash": 120, "hybrid": 200},
    model_batch=(4, 128),
    hybrid_batch=(2, 256),
    net_batch=(2, 128),
    text_rows=16,
    candidates=24,
    held_out=12,
)
