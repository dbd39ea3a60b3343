"""The heads' maths in NumPy, over a publisher's own tensor names, with no cache: each draft starts from nothing."""

import numpy as np

from tests.drafters.layouts import DIM, HEADS, KV_HEADS, tensors_of


class Reference:
    def __init__(self, layout, borrowed):
        self.layout, self.config = layout, layout.config | layout.config.get("dflash_config", {})
        own = {name: x.astype(np.float64) for name, x in tensors_of(layout).items()}
        self.tensors = {
            "embed_tokens.weight": borrowed["embed.weight"],
            "lm_head.weight": borrowed["head.weight"],
        } | own

    def logits(self, tokens, features, anchor, depth):
        """For the `depth` tokens after `anchor`, each given the true ones before it."""
        draft = self._eagle if self.layout.method.startswith("eagle") else self._block
        return draft(tokens, features[:anchor].astype(np.float64), anchor, depth)

    def _eagle(self, tokens, features, anchor, depth):
        layer, is_first_kind = self.layout.prefix.format(0), self.layout.method == "eagle"
        states = features if is_first_kind or "fc.weight" not in self.tensors else self._linear("fc", features)
        for _ in range(depth):
            embedded = self.tensors["embed_tokens.weight"][tokens[1 : len(states) + 1]]
            if is_first_kind:
                x = joined = self._linear("fc", np.hstack([embedded, states]))
            else:
                normed = self._norm(layer + "input_layernorm", embedded), self._norm(layer + "hidden_norm", states)
                x, joined = states, np.hstack(normed)
            output = self._layer(layer, x, joined, causal=True)
            states = np.vstack([states, output[-1]])
        return self._linear("lm_head", states[anchor:] if is_first_kind else self._norm("norm", states[anchor:]))

    def _block(self, tokens, features, anchor, depth):
        context = self._norm("hidden_norm", self._linear("fc", features))
        masks = [self.config["mask_token_id"]] * (self.config["block_size"] - 1)
        x = self.tensors["embed_tokens.weight"][[tokens[anchor], *masks]]
        for layer in map(self.layout.prefix.format, range(self.config["num_hidden_layers"])):
            x = self._layer(layer, x, np.vstack([context, self._norm(layer + "input_layernorm", x)]), causal=False)
        logits = self._linear("lm_head", self._norm("norm", x))[self.layout.method == "dflash" :]
        if self.config.get("markov_rank"):
            previous = self.tensors["markov_head.markov_w1.weight"][tokens[anchor : anchor + depth]]
            logits += self._linear("markov_head.markov_w2", previous)
        return logits

    def _layer(self, layer, x, inputs, causal):
        """`inputs` has a row for every position, and `x` for the last few."""
        q, k, v = (self._linear(f"{layer}self_attn.{n}_proj", inputs).reshape(len(inputs), -1, DIM) for n in "qkv")
        if self.config["model_type"] == "qwen3":
            q, k = self._norm(layer + "self_attn.q_norm", q), self._norm(layer + "self_attn.k_norm", k)
        k, v = (np.repeat(y, HEADS // KV_HEADS, axis=1) for y in (k, v))
        weights = np.exp(np.einsum("qhd,khd->hqk", self._rotate(q), self._rotate(k)) / DIM**0.5)
        weights = np.tril(weights) if causal else weights
        attended = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), v)
        x = x + self._linear(layer + "self_attn.o_proj", attended[-len(x) :].reshape(len(x), -1))
        normed = self._norm(layer + "post_attention_layernorm", x)
        gate, up = (self._linear(f"{layer}mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self._linear(layer + "mlp.down_proj", gate / (1 + np.exp(-gate)) * up)

    def _rotate(self, x):
        frequencies = float(self.config.get("rope_theta", 10000)) ** (-np.arange(0, DIM, 2) / DIM)
        pairs = (x[..., : DIM // 2] + 1j * x[..., DIM // 2 :]) * np.exp(
            1j * np.arange(len(x))[:, None, None] * frequencies
        )
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    def _linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        return self.tensors[f"{name}.weight"] * x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
