"""The options of an engine, checked before anything is loaded."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jaxspec import checks, vllm_options

logger = logging.getLogger("jaxspec")

MAX_DEPTH = 32
MIN_STORE_TOKENS, MAX_STORE_TOKENS = 1 << 10, 1 << 18
METHODS = ("auto", "ngram", "draft_model", "eagle", "eagle3", "dflash", "dspark", "mtp")
METHODS_WITHOUT_MODEL = ("auto", "ngram", "mtp")
DEFAULT_MAX_IMAGES = 64
MAX_IMAGE_PIXELS = 8192 * 8192
DTYPES = {"auto": "auto", "float32": "float32", "float": "float32", "bfloat16": "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """The keys of `speculative_config`. `docs/api.md` describes each."""

    method: str | None = None  # If None, it is read from the checkpoint that `model` names.
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    num_learned_tokens: int | None = None
    store_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    rejection_sample_method: str = "coupled"
    draft_sample_method: str | None = None
    synthetic_acceptance_length: float | None = None
    synthetic_acceptance_rates: Sequence[float] | None = None
    disable_padded_drafter_batch: bool = False
    draft_tensor_parallel_size: int | None = None
    rope_theta: float | None = None  # This and the next field override a draft network's config.
    eagle_aux_hidden_state_layer_ids: Sequence[int] | None = None

    @classmethod
    def from_dict(cls, options: Any) -> Self:
        if not isinstance(options, Mapping):
            checks.refuse("speculative_config", "a dict or None", options)
        names = [field.name for field in dataclasses.fields(cls)]
        options = checks.supported_options("speculative_config", options, names, vllm_options.SPECULATIVE)
        if str(options.get("method")).endswith("_mtp"):  # vLLM also takes the method with a family's name before it
            options["method"] = "mtp"
        if options.get("model") in (*METHODS_WITHOUT_MODEL, "[ngram]"):
            options = options | {"model": None, "method": options.get("method") or options["model"].strip("[]")}
        elif options.get("model") is not None:
            options["model"] = _name_or_path("speculative_config's model", options["model"])
        return cls(**options)

    def __post_init__(self) -> None:
        if self.method is not None:
            checks.choice("speculative_config's method", self.method, METHODS)
        if self.method not in ("mtp", "auto") and (self.model is None) != (self.method == "ngram"):
            raise ValueError(
                "speculative_config needs either a drafter's 'model', or method 'ngram' and no model, or method "
                "'auto' or 'mtp'"
            )
        if self.revision is not None:
            checks.text("speculative_config's revision", self.revision)
        if self.num_speculative_tokens is not None:
            checks.integer("num_speculative_tokens", self.num_speculative_tokens, 0, MAX_DEPTH)
        for name in ("prompt_lookup_min", "prompt_lookup_max"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1, 64)
                if self.method != "ngram":
                    raise ValueError(f"{name} applies only to method 'ngram'")
        checks.integer("prompt_lookup_min", self.lookup_range[0], 1, self.lookup_range[1])
        checks.choice("rejection_sample_method", self.rejection_sample_method, ("coupled", "standard", "synthetic"))
        if self.draft_sample_method is not None:
            checks.choice("draft_sample_method", self.draft_sample_method, ("greedy", "probabilistic"))
        checks.boolean("disable_padded_drafter_batch", self.disable_padded_drafter_batch)
        if self.rope_theta is not None:
            checks.number("rope_theta", self.rope_theta, 1, 1e12, exclude_low=True)
        if self.eagle_aux_hidden_state_layer_ids is not None:
            for layer in checks.items(
                "eagle_aux_hidden_state_layer_ids", self.eagle_aux_hidden_state_layer_ids, "layers"
            ):
                checks.integer("each of eagle_aux_hidden_state_layer_ids", layer, 0)
        for name in ("revision", "rope_theta", "eagle_aux_hidden_state_layer_ids"):
            if self.method == "ngram" and getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to method 'ngram'")
        if self.revision is not None and self.model is None:
            raise ValueError("speculative_config's revision needs its 'model'")
        self._check_auto()
        self._check_synthetic()

    @property
    def of_learned(self) -> Self:
        """With method 'auto', the options of its head or draft model alone."""
        return dataclasses.replace(
            self, method=None if self.model else "mtp", num_learned_tokens=None, store_tokens=None
        )

    @property
    def lookup_range(self) -> tuple[int, int]:
        shortest, longest = self.prompt_lookup_min, self.prompt_lookup_max
        return shortest or longest or 2, longest or shortest or 4

    @property
    def samples_drafts(self) -> bool:
        default = "greedy" if self.rejection_sample_method == "standard" else "probabilistic"
        return (self.draft_sample_method or default) == "probabilistic"

    @property
    def synthetic_rates(self) -> tuple[float, ...]:
        """Entry i is the chance that the first i + 1 drafts all pass."""
        if (length := self.synthetic_acceptance_length) is not None:
            return rates_for_length(length)
        return tuple(map(float, () if self.synthetic_acceptance_rates is None else self.synthetic_acceptance_rates))

    def _check_auto(self) -> None:
        if self.num_learned_tokens is not None:
            checks.integer("num_learned_tokens", self.num_learned_tokens, 1, MAX_DEPTH)
        if self.store_tokens is not None and checks.integer("store_tokens", self.store_tokens, 0):
            checks.integer("store_tokens, unless it is 0,", self.store_tokens, MIN_STORE_TOKENS, MAX_STORE_TOKENS)
        for name in ("num_learned_tokens", "store_tokens"):
            if getattr(self, name) and self.method != "auto":
                raise ValueError(f"{name} applies only to method 'auto'")
        if self.method == "auto" and self.rejection_sample_method == "standard":
            raise ValueError(
                "method 'auto' needs rejection_sample_method 'coupled', not 'standard', which is exact only if the "
                "choice of a draft does not depend on the sampled token"
            )

    def _check_synthetic(self) -> None:
        length, rates = self.synthetic_acceptance_length, self.synthetic_acceptance_rates
        if (length is not None) + (rates is not None) != (self.rejection_sample_method == "synthetic"):
            raise ValueError(
                "rejection_sample_method 'synthetic' needs exactly one of synthetic_acceptance_length and "
                "synthetic_acceptance_rates, and no other method takes them"
            )
        depth = self.num_speculative_tokens
        if length is not None:
            checks.number("synthetic_acceptance_length", length, 1, (MAX_DEPTH if depth is None else depth) + 1)
        if rates is not None:
            name = "synthetic_acceptance_rates"
            rates = [checks.number(f"each of {name}", rate, 0, 1) for rate in checks.items(name, rates, "rates")]
            if any(later > earlier for earlier, later in itertools.pairwise(rates)) or depth not in (None, len(rates)):
                checks.refuse(name, "one rate per speculative token, never increasing", rates)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `LLM`. `docs/api.md` describes each; None leaves the choice to the engine."""

    model: str
    speculative_config: SpeculativeConfig | None = None
    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    revision: str | None = None
    load_format: str = "auto"
    dtype: str = "auto"
    kernels: str = "auto"
    seed: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 64
    num_gpu_blocks_override: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    tensor_parallel_size: int = 1
    quantization: str | None = None
    quantize_activations: bool = False
    kv_cache_dtype: str = "auto"
    batch_invariant: bool = False
    logprobs_mode: str = "raw_logprobs"
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    language_model_only: bool = False
    allowed_local_media_path: str = ""
    limit_mm_per_prompt: Mapping[str, int] = dataclasses.field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Builds the config from `LLM`'s keyword arguments, where None means the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        options = checks.supported_options("LLM", options, names, vllm_options.ENGINE)
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("max_model_len"), int) and given["max_model_len"] == -1:
            del given["max_model_len"]  # In vLLM, -1 leaves the choice to the engine.
        given["model"] = _name_or_path("model", given.get("model"))
        if "tokenizer" in given:
            given["tokenizer"] = _name_or_path("tokenizer", given["tokenizer"])
        if isinstance(folder := given.get("allowed_local_media_path"), str | os.PathLike) and folder:
            given["allowed_local_media_path"] = os.path.realpath(os.path.expanduser(folder))  # noqa: PTH111
        if "dtype" in given:  # It may be a dtype object, such as jnp.bfloat16 or torch.bfloat16.
            name = getattr(given["dtype"], "__name__", str(given["dtype"])).removeprefix("torch.")
            if name in ("half", "float16"):
                logger.warning("there is no float16, so dtype=%r runs in bfloat16, which has the same size", name)
                name = "bfloat16"
            given["dtype"] = DTYPES.get(name, name)
        if "speculative_config" in given:
            given["speculative_config"] = SpeculativeConfig.from_dict(given["speculative_config"])
        return cls(**given)

    def __post_init__(self) -> None:
        checks.choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        checks.choice("dtype", self.dtype, ("auto", "float32", "bfloat16"))
        checks.choice("kernels", self.kernels, ("auto", "pallas", "xla"))
        checks.choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        checks.choice("generation_config", self.generation_config, ("auto", "vllm"))
        if not isinstance(self.override_generation_config, Mapping):
            checks.refuse("override_generation_config", "a dict", self.override_generation_config)
        checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, exclude_low=True)
        checks.integer("block_size", self.block_size, 1, 1024)
        for flag in ("skip_tokenizer_init", "enable_prefix_caching", "async_scheduling", "batch_invariant"):
            checks.boolean(flag, getattr(self, flag))
        for size in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "num_gpu_blocks_override"):
            if getattr(self, size) is not None:
                checks.integer(size, getattr(self, size), 2 if size == "max_model_len" else 1, 2**28)
        if self.seed is not None:
            checks.integer("seed", self.seed)
        if self.revision is not None:
            checks.text("revision", self.revision)
        self._check_shards()
        self._check_images()
        self._check_fp8()
        method = self.speculative_config and self.speculative_config.rejection_sample_method
        if self.batch_invariant and method == "standard":
            raise ValueError("batch_invariant=True needs rejection_sample_method 'coupled', not 'standard'")

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", DEFAULT_MAX_IMAGES)

    def _check_images(self) -> None:
        checks.boolean("language_model_only", self.language_model_only)
        folder = checks.text("allowed_local_media_path", self.allowed_local_media_path)
        if folder and not os.path.isdir(folder):  # noqa: PTH112  # Path.is_dir raises on an overlong name
            checks.refuse("allowed_local_media_path", "a folder", folder)
        for name, keys, off_values, least in [
            ("limit_mm_per_prompt", ["image"], {"video": (0,), "audio": (0,)}, 0),
            ("mm_processor_kwargs", ["min_pixels", "max_pixels"], {}, 1),
        ]:
            if not isinstance(given := getattr(self, name), Mapping):
                checks.refuse(name, "a dict", given)
            for key, value in checks.supported_options(name, given, keys, off_values).items():
                checks.integer(f"{key} in {name}", value, least, MAX_IMAGE_PIXELS)

    def _check_fp8(self) -> None:
        if self.quantization is not None:
            checks.choice("quantization", self.quantization, ("fp8",))
        checks.choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", "fp8", "fp8_e4m3"))
        if checks.boolean("quantize_activations", self.quantize_activations) and self.batch_invariant:
            raise ValueError("batch_invariant=True needs quantize_activations=False: only large batches are rounded")

    def _check_shards(self) -> None:
        shards = checks.integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        if self.batch_invariant and shards > 1:
            raise ValueError(
                "batch_invariant=True needs tensor_parallel_size=1: the order of a sum across devices may depend on "
                "the batch"
            )
        draft_shards = self.speculative_config and self.speculative_config.draft_tensor_parallel_size
        if draft_shards is not None and checks.integer("draft_tensor_parallel_size", draft_shards) not in (1, shards):
            checks.refuse("draft_tensor_parallel_size", f"1 or tensor_parallel_size ({shards})", draft_shards)

    def result_settings(self) -> dict[str, Any]:
        """Returns the options that affect results, as JSON values. A resumed batch job must have the same ones."""
        names = ("model", "tokenizer", "skip_tokenizer_init", "revision", "dtype", "seed", "max_model_len")
        settings = {name: getattr(self, name) for name in names} | {"random_weights": self.load_format == "dummy"}
        settings |= {"quantization": self.quantization, "batch_invariant": self.batch_invariant}
        for name in ("logprobs_mode", "quantize_activations", "kv_cache_dtype"):
            if getattr(self, name) != getattr(EngineConfig, name):
                settings[name] = getattr(self, name)
        if self.mm_processor_kwargs:
            settings["mm_processor_kwargs"] = {key: int(value) for key, value in self.mm_processor_kwargs.items()}
        settings["speculative_config"] = None  # With coupled verification, the drafter changes no result.
        speculative = self.speculative_config
        if speculative is not None and speculative.rejection_sample_method != "coupled":
            given = {name: value for name, value in dataclasses.asdict(speculative).items() if value is not None}
            given.pop("draft_tensor_parallel_size", None)
            settings["speculative_config"] = given
        return settings


def rates_for_length(length: float) -> tuple[float, ...]:
    """Returns the synthetic acceptance rates that give this many tokens per step."""
    return (1.0,) * int(length - 1) + (length % 1,)


def _name_or_path(field: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        checks.refuse(field, "a hub id or a folder", value)
    return os.fsdecode(value)
