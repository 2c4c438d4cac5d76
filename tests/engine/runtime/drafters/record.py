"""Stores what `speculators` makes of random MTP layers and EAGLE-3 heads, for test_heads.py.

That package pins transformers, so it is no test dependency. In a virtual environment with speculators 0.9.0:

    python -m tests.engine.runtime.drafters.record
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.checkpoints import QWEN3_5, write_checkpoint
from tests.drafters import add_mtp, random_tensors, write_eagle
from tests.engine.runtime.driving import prompts

RECORDED = Path(__file__).with_name("speculators.npz")
(PROMPT,) = prompts(37)
DRAFTS = 3
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MTP = {"qwen3_5_text": QWEN3_5, "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}}
EAGLE_DEPTH = 8
EAGLE = {
    "original": {"original": True},
    "original with named layers": {"original": True, "eagle_aux_hidden_state_layer_ids": [1, 3, 7]},
    "speculators": {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 6]},
    "qwen3, normed together": {"block": {"model_type": "qwen3"}, "norm_before_fc": True, "embed_requires_grad": True},
    "3.1, two layers": {"block": {"num_hidden_layers": 2}, "fc_norm": True, "norm_output": True}
    | {"draft_vocab_size": 320},
}


def write_model(folder, family, **config):
    model = write_checkpoint(folder, family, **config)
    model.load_state_dict(random_tensors({name: each.shape for name, each in model.state_dict().items()}))
    model.save_pretrained(folder)
    return model


def write_mtp_case(folder, family):
    model = write_model(folder, family, **MTP[family])
    add_mtp(folder, model)
    return model


def write_eagle_case(folder, case):
    return write_model(folder, "llama", num_hidden_layers=EAGLE_DEPTH), *write_eagle(folder / "head", **EAGLE[case])


def chain(model, draft_after):
    """The logits of each draft after the prompt and the model's first token. `draft_after` gives one, in target ids."""
    tokens = [*PROMPT, int(model(torch.tensor([PROMPT])).logits[0, -1].argmax())]
    states = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    rows = []
    for _ in range(DRAFTS):
        rows.append(draft_after(states, tokens))
        tokens.append(int(rows[-1].argmax()))
    return torch.stack(rows).numpy()


def mtp_chain(folder, family):
    """Its own `forward` is for training, where later drafts do not see the earlier. So its layer is called."""
    from speculators import MTPDraftModel, MTPSpeculatorConfig
    from speculators.convert.mtp import MTPConverter

    model = write_mtp_case(folder, family)
    head = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=model.config)).eval()
    assert not head.load_state_dict(MTPConverter().convert_to_state_dict(folder), strict=False).unexpected_keys
    own = []

    def draft_after(states, tokens):
        hidden, count = torch.cat([states[-1], *own], 1), len(tokens) - 1
        result = head.mtp_layers[0](
            hidden,
            model.model.embed_tokens(torch.tensor([tokens[1:]])),
            attention_mask=torch.full((1, 1, count, count), -torch.inf).triu(1),
            position_embeddings=head.rotary_emb(hidden, torch.arange(count).expand(3, 1, count)),
        )
        own.append(result[:, -1:])
        return model.lm_head(result[0, -1])

    return chain(model, draft_after)


def eagle_chain(folder, case):
    from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig

    model, config, tensors = write_eagle_case(folder, case)
    config = Eagle3SpeculatorConfig(**config)
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel(config).eval()
    loaded = head.load_state_dict({"embed_tokens.weight": model.model.embed_tokens.weight} | tensors, strict=False)
    assert not loaded.unexpected_keys and all(name.startswith("verifier") for name in loaded.missing_keys)
    taps = config.eagle_aux_hidden_state_layer_ids or [2, EAGLE_DEPTH // 2, EAGLE_DEPTH - 3]
    ids = torch.arange(config.draft_vocab_size) + tensors.get("d2t", 0)
    logits = []
    head.lm_head.register_forward_hook(lambda module, given, result: logits.append(result[0]))

    def draft_after(states, tokens):
        """Its pass n gives each row's draft n, from the tokens that follow the row. The rows past the prompt pad it."""
        steps = len(tokens) - len(PROMPT)
        features = torch.nn.functional.pad(torch.cat([states[tap] for tap in taps], -1), (0, 0, 0, steps - 1))
        inputs = torch.tensor([tokens[1:]])
        head(features, inputs, torch.zeros_like(inputs), ttt_steps=steps)
        return torch.full((model.config.vocab_size,), -torch.inf).index_copy_(0, ids, logits[-1][len(PROMPT) - 1])

    return chain(model, draft_after)


if __name__ == "__main__":
    results = {}
    for cases, record in ((MTP, mtp_chain), (EAGLE, eagle_chain)):
        for case in cases:
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                results[case] = record(Path(folder), case)
    np.savez_compressed(RECORDED, **results)
