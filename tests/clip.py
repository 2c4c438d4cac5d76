"""A small random CLIP."""

import tokenizers
import torch
import transformers
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from tests.vision import IDS, make_tokenizer, picture, randomise

END = IDS["<|im_end|>"]
TEXTS = ["a cat", "x" * 76, *(f"{n} dogs " * (n % 5 + 1) for n in range(16))]
PICTURES = [picture(130, 70), picture(40, 90, seed=1)]


def write_clip(folder):
    """Returns the folder, and transformers' vectors of TEXTS and then PICTURES."""
    tokenizer = make_tokenizer(pad_token="<|im_end|>")
    ending = tokenizers.processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", END)])
    tokenizer.backend_tokenizer.post_processor = ending
    sizes = {"intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | {"hidden_size": 128, "vocab_size": 320, "bos_token_id": 0, "eos_token_id": END},
        vision_config=sizes | {"hidden_size": 64, "image_size": 48, "patch_size": 4},
        projection_dim=48,
    )
    torch.manual_seed(0)
    model, processor = randomise(transformers.CLIPModel(config)), CLIPImageProcessorPil(size=52, crop_size=48)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    ids = tokenizer(TEXTS, padding=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        out = model(input_ids=ids, **processor(PICTURES, return_tensors="pt"))
    return str(folder), torch.cat((out.text_embeds, out.image_embeds))
