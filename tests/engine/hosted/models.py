"""Small random checkpoints of the hosted families, whose every window and threshold a prompt of 70 tokens passes."""

import torch
import transformers

from tests.checkpoints import SMALL

_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 16.0, "original_max_position_embeddings": 32}
_DEEPSEEK = {"num_key_value_heads": 4, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
_DEEPSEEK |= {"v_head_dim": 12, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DEEPSEEK |= {"first_k_dense_replace": 1, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.9}}
_DEEPSEEK |= {"head_dim": 8}
TEXT = {
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 20, "n_group": 4, "topk_group": 2},
    "llama4_text": {"num_hidden_layers": 4, "intermediate_size_mlp": 96, "num_local_experts": 4}
    | {"interleave_moe_layer_step": 2, "attention_chunk_size": 24, "floor_scale": 10, "attn_scale": 0.5},
    "gemma3n_text": {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "sliding_window": 19, "laurel_rank": 8}
    | {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]}
    | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 4.0}
    | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0, 0.0]},
}
_TILES = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
WHOLE = {
    "llama4": {
        "text_config": SMALL | TEXT["llama4_text"],
        "vision_config": _TILES
        | {"num_attention_heads": 2, "projector_input_dim": 48, "projector_output_dim": 48, "vision_output_dim": 48},
        "image_token_index": 300,
    },
    "mllama": {
        "text_config": SMALL | {"num_hidden_layers": 4, "cross_attention_layers": [1, 3], "pad_token_id": None},
        "vision_config": _TILES
        | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64},
        "image_token_index": SMALL["vocab_size"],
    },
}


def write(folder, family, **changes):
    """Returns the model, in float32."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if family in TEXT else transformers.AutoModelForImageTextToText
    settings = SMALL | TEXT[family] if family in TEXT else WHOLE.get(family, {})
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings | changes))
    for name, tensor in model.state_dict().items():  # gates and biases start at 0, which would hide their misuse
        if "vision_tower" not in name:
            if tensor.dim() == 1:
                tensor.normal_(0 if name.endswith("bias") else 1, 0.2)
            else:
                tensor.normal_(0, 1.3 * tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder, max_shard_size="300KB")
    return model.eval()
