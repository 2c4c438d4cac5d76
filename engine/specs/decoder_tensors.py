"""The tensors of a native decoder, which follow from its layers."""

from dataclasses import replace
from typing import Any

from engine.specs.layers import AttentionSpec, DeltaSpec, LayerSpec, MlpSpec
from engine.specs.model import ModelSpec
from engine.specs.tensors import (
    ExpertStacks,
    LinearSpec,
    MatrixSpec,
    NormSpec,
    Projection,
    ScalarSpec,
    TableSpec,
    Tensors,
    TensorSpec,
    single,
)

RANDOM_EMBEDDING_GAIN = 1024
"""Random layers drown a small embedding, and every token would then take the same few experts."""


def decoder_tensors(spec: ModelSpec) -> Tensors:
    """Four bits cost the embedding, the head and the last projection before it most, so those keep eight."""
    width = spec.hidden_size
    embedding = matrix_spec(spec, single("model.embed_tokens", spec.vocab_size), width, fewest_bits=8)
    if any(each.fan < each.count for each in spec.mixtures):
        embedding = replace(embedding, random_gain=RANDOM_EMBEDDING_GAIN)
    if spec.tied_head:
        head = embedding = replace(embedding, is_head=True)
    else:
        head = matrix_spec(spec, single("lm_head", spec.vocab_size), width, fewest_bits=8, is_head=True)
    tensors: Tensors = {
        "embedding": embedding,
        "layers": [layer_tensors(spec, index) for index in range(spec.depth)],
        "norm": norm_spec(spec, "model.norm", width),
        "head": LinearSpec(head),
    }
    if size := spec.layer_inputs_size:
        # The projection is divided by the root of the width before its norm, which is the same as multiplying `eps`.
        tensors["layer_inputs"] = {
            "table": TableSpec("model.embed_tokens_per_layer.weight", (spec.vocab_size, size)),
            "projection": LinearSpec(
                matrix_spec(spec, single("model.per_layer_model_projection", size), width, fewest_bits=8)
            ),
            "norm": NormSpec("model.per_layer_projection_norm", size // spec.depth, spec.norm_eps * width),
        }
    return tensors


def unused_tensors(spec: ModelSpec) -> tuple[str, ...]:
    """How their names begin. A checkpoint may hold keys and values for layers that borrow theirs."""
    borrowers = range(spec.depth - spec.borrowing, spec.depth)
    return (*spec.skipped, *(f"model.layers.{index}.self_attn.{part}_" for index in borrowers for part in "kv"))


def layer_tensors(spec: ModelSpec, index: int, module: str = "model") -> Tensors:
    layer, name, width = spec.layers[index], f"{module}.layers.{index}", spec.hidden_size
    mixer_norm = norm_spec(spec, f"{name}.input_layernorm", width)
    tensors: Tensors = {"mixer_norm": mixer_norm}
    if isinstance(layer.mixer, DeltaSpec):
        tensors |= _delta(spec, layer.mixer, f"{name}.linear_attn")
    else:
        tensors |= _attention(spec, layer.mixer, f"{name}.self_attn", mixer_norm)
    if layer.post_norms:
        tensors["mixer_post_norm"] = norm_spec(spec, f"{name}.post_attention_layernorm", width)
        tensors["mlp_norm"] = norm_spec(spec, f"{name}.pre_feedforward_layernorm", width)
        tensors["mlp_post_norm"] = norm_spec(spec, f"{name}.post_feedforward_layernorm", width)
    else:
        tensors["mlp_norm"] = norm_spec(spec, f"{name}.post_attention_layernorm", width)
    if layer.experts:
        tensors |= _experts(spec, layer, f"{name}.mlp")
    elif layer.mlp:
        tensors["mlp"] = _mlp(spec, layer.mlp, f"{name}.mlp", tensors["mlp_norm"], last=index == spec.depth - 1)
    if layer.own_input:
        tensors["own_input"] = _own_input(spec, layer.own_input, name)
    if layer.scaled:
        tensors["gain"] = ScalarSpec(f"{name}.layer_scalar", 1.0)
    return tensors


def _own_input(spec: ModelSpec, size: int, name: str) -> Tensors:
    width = spec.hidden_size
    gate = matrix_spec(spec, single(f"{name}.per_layer_input_gate", size), width, fewest_bits=8)
    return {
        "gate": LinearSpec(gate, activation="gelu_pytorch_tanh"),
        "projection": LinearSpec(matrix_spec(spec, single(f"{name}.per_layer_projection", width), size, fewest_bits=8)),
        # The input is divided by the root of 2, which changes nothing but this norm's `eps`.
        "norm": NormSpec(f"{name}.post_per_layer_input_norm", width, 2 * spec.norm_eps),
    }


def _attention(spec: ModelSpec, attention: AttentionSpec, name: str, norm: NormSpec) -> Tensors:
    width = spec.hidden_size
    owns = attention.borrows is None
    qkv = [Projection(f"{name}.q_proj", 2 * attention.query_size if attention.gated else attention.query_size)]
    if owns:
        qkv += [Projection(f"{name}.k_proj", attention.key_size), Projection(f"{name}.v_proj", attention.key_size)]
    output = matrix_spec(spec, single(f"{name}.o_proj", width), attention.query_size)
    columns, after = (2 * width, None) if attention.joined else (width, norm)
    tensors: Tensors = {
        "qkv": LinearSpec(matrix_spec(spec, tuple(qkv), columns, after=after), attention.qkv_bias),
        "output": LinearSpec(output, attention.output_bias),
    }
    if attention.qk_norm:
        normed = ("q_norm", "k_norm") if owns else ("q_norm",)
        for role in normed:
            tensors[role] = replace(
                norm_spec(spec, f"{name}.{role}", attention.head_dim), order=attention.rope.channels
            )
    if attention.value_norm and owns:
        tensors["v_norm"] = norm_spec(spec, "", attention.head_dim)
    return tensors


def _delta(spec: ModelSpec, delta: DeltaSpec, name: str) -> Tensors:
    width, heads = spec.hidden_size, delta.value_heads
    inputs = Projection(f"{name}.in_proj_qkv", delta.convolved_size), Projection(f"{name}.in_proj_z", delta.mixed_size)
    gates = Projection(f"{name}.in_proj_b", heads), Projection(f"{name}.in_proj_a", heads)
    return {
        "qkv": LinearSpec(matrix_spec(spec, inputs, width)),
        "output": LinearSpec(matrix_spec(spec, single(f"{name}.out_proj", width), delta.mixed_size)),
        "delta": {
            # The gates are few, and an error in a decay grows with every token.
            "gates": LinearSpec(MatrixSpec(gates, width, fewest_bits=16)),
            "convolution": TensorSpec(f"{name}.conv1d.weight", (delta.convolved_size, 1, delta.taps)),
            "log_rates": TensorSpec(f"{name}.A_log", (heads,), exact=True),
            "step_biases": TensorSpec(f"{name}.dt_bias", (heads,), exact=True),
            "norm": NormSpec(f"{name}.norm", delta.value_size, spec.norm_eps),
        },
    }


def _mlp(spec: ModelSpec, mlp: MlpSpec, name: str, norm: NormSpec | None = None, last: bool = False) -> Tensors:
    gate_up = matrix_spec(spec, _gate_and_up(name, mlp.inner), spec.hidden_size, gated=True, after=norm)
    down = matrix_spec(spec, single(f"{name}.down_proj", spec.hidden_size), mlp.inner, fewest_bits=8 if last else 4)
    return {"gate_up": LinearSpec(gate_up, mlp.bias, mlp.activation), "down": LinearSpec(down, mlp.bias)}


def _experts(spec: ModelSpec, layer: LayerSpec, name: str) -> Tensors:
    assert layer.experts
    experts, width = layer.experts, spec.hidden_size
    modules = [f"{name}.experts.{index}" for index in range(experts.count)]
    first = _mlp(spec, MlpSpec(experts.inner), modules[0])  # whose formats stand for all
    gates_and_ups = tuple(part for module in modules for part in _gate_and_up(module, experts.inner))
    downs = tuple(Projection(f"{module}.down_proj", width) for module in modules)
    gate_up, down = replace(first["gate_up"].matrix, parts=gates_and_ups), replace(first["down"].matrix, parts=downs)
    tensors: Tensors = {"experts": ExpertStacks(gate_up, down, experts)}
    gates = [Projection(f"{name}.gate", experts.count)]
    if layer.mlp:
        gates.append(Projection(f"{name}.shared_expert_gate", 1))
        tensors["mlp"] = _mlp(spec, layer.mlp, f"{name}.shared_expert")
    # The router is small, and rounding it would change which experts run.
    tensors["router"] = LinearSpec(MatrixSpec(tuple(gates), width, fewest_bits=16))
    return tensors


def _gate_and_up(name: str, inner: int) -> tuple[Projection, Projection]:
    return Projection(f"{name}.gate_proj", inner), Projection(f"{name}.up_proj", inner)


def matrix_spec(spec: ModelSpec, parts: tuple[Projection, ...], columns: int, **options: Any) -> MatrixSpec:
    formats = tuple(spec.scheme.format_of(part.module) for part in parts) if spec.scheme else ()
    return MatrixSpec(parts, columns, formats=formats, **options)


def norm_spec(spec: ModelSpec, module: str, size: int) -> NormSpec:
    return NormSpec(module, size, spec.norm_eps, spec.norm_offset)
