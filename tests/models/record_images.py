"""Records tests/models/fixtures/qwen3_5-images: a tiny random checkpoint, two images, and what transformers gives.

It needs torch and transformers 5.27, which the tests do not. Usage: python -m tests.models.record_images
"""

import shutil

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from tests.models.record_hybrid import FIXTURES, TEXT, save_random_model

FOLDER = FIXTURES / "qwen3_5-images"
IMAGE, PATCH, MERGE, MIN_PIXELS, MAX_PIXELS = 41, 3, 2, 400, 2900
IMAGE_SIZES = [(49, 83), (19, 11)]  # Height and width. The first is shrunk, and the second enlarged.

# Of the six frequencies, one follows the row and two the column. Time takes the turn that the row leaves.
ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 1, 2]}
SETTINGS = {
    "model_type": "qwen3_5",
    "image_token_id": IMAGE,
    "text_config": TEXT | {"rope_parameters": ROPE},
    "vision_config": {
        "depth": 2,
        "hidden_size": 36,
        "intermediate_size": 17,
        "num_heads": 3,
        "patch_size": PATCH,
        "out_hidden_size": TEXT["hidden_size"],
        "num_position_embeddings": 25,
    },
}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    save_random_model(FOLDER, AutoModelForImageTextToText, SETTINGS)
    model = AutoModelForImageTextToText.from_pretrained(FOLDER, dtype=torch.float32, attn_implementation="eager")
    size, half = {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}, [0.5] * 3
    processor = Qwen2VLImageProcessorPil(size=size, patch_size=PATCH, merge_size=MERGE, image_mean=half, image_std=half)
    processor.save_pretrained(FOLDER)

    random = np.random.default_rng(0)
    images = [random.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in IMAGE_SIZES]
    inputs = dict(processor(images=[Image.fromarray(image) for image in images], return_tensors="pt"))
    prompt = np.insert(random.integers(IMAGE, size=20), [5, 9], IMAGE)
    repeats = np.ones_like(prompt)
    repeats[prompt == IMAGE] = inputs["image_grid_thw"].prod(dim=1).numpy() // MERGE**2
    tokens = torch.tensor(np.repeat(prompt, repeats))[None]
    inputs |= {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE).int()}
    logits = model(**inputs).logits[0]
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
    )

    sizes = np.exp(random.uniform(0, 5.2, size=(300, 2))).astype(int)
    np.savez_compressed(
        FOLDER / "expected.npz",
        first_image=images[0],
        second_image=images[1],
        prompt=prompt,
        tokens=output.sequences[0].numpy(),
        logits=torch.cat([logits[:-1], *output.logits]).numpy(),
        sizes=sizes,
        resized=[
            smart_resize(height, width, PATCH * MERGE, MIN_PIXELS, MAX_PIXELS) for height, width in sizes.tolist()
        ],
    )


if __name__ == "__main__":
    main()
