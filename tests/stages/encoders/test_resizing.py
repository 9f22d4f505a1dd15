"""Resizing on the device, against the processors' own on the host."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import resize
from transformers.utils.import_utils import is_torchvision_greater_or_equal

from omnistage.stages.encoders.resizing import RADII, resize_exactly
from omnistage.stages.families import load_encoder, open_checkpoint
from support.media import CAT
from support.models import checkpoint, context, photo

LONG = {"text_config": {"max_position_embeddings": 2**15}}  # a picture may take half
PYTORCHS = [own for own in RADII if own != Image.Resampling.LANCZOS or is_torchvision_greater_or_equal("0.27")]
OTHERS = "qwen2_vl qwen3_vl qwen3_5 glm4v glm_ocr qwen2_5_omni qwen3_omni ernie ovis paddleocr dots keye"


def encoder_of(name, device="cpu", overrides=None, **config):
    own = replace(context(checkpoint(name)[0], device, **config), hf_overrides=overrides or {})
    return load_encoder(open_checkpoint(own), "image")


def check(encoder, picture):
    encoder.resizes_on_device = False
    on_host = encoder.preprocess_image(picture, False)
    encoder.resizes_on_device = True
    on_device = encoder.preprocess_image(picture, False)
    assert on_device.inputs["pixels"].shape[2:] == picture.size[::-1] != on_host.inputs["pixels"].shape[2:]
    assert on_device.ids.tolist() == on_host.ids.tolist()
    assert torch.equal(encoder._fitted_to(**on_device.unpinned().inputs).cpu(), on_host.inputs["pixels"])
    assert encoder.infer([on_device, on_host]).shape[0] == 2 * encoder.num_embeds(on_host)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("resample", PYTORCHS)
def test_any_size_gives_the_bytes_of_pytorchs_resizing_on_the_host(resample, device):
    seeded = torch.Generator().manual_seed(0)
    edges = [[1, 1, 28, 56], [1, 90, 28, 90], [90, 1, 90, 28], [56, 56, 28, 112], [5, 4000, 5, 1008]]
    for height, width, *size in edges + torch.randint(1, 120, (200, 4), generator=seeded).tolist():
        pixels = torch.randint(256, (height, width, 4), dtype=torch.uint8, generator=seeded)
        expected = resize(pixels.permute(2, 0, 1), size, resample).permute(1, 2, 0)
        assert torch.equal(resize_exactly(pixels.to(device), *size, resample).cpu(), expected), (height, width, size)


@pytest.mark.parametrize("resample", RADII)
def test_any_size_gives_the_bytes_of_pillows_resizing_in_each_direction(resample):
    seeded = torch.Generator().manual_seed(0)
    for height, width, *size in torch.randint(1, 120, (100, 4), generator=seeded).tolist():
        pixels = torch.randint(256, (height, width, 4), dtype=torch.uint8, generator=seeded)
        expected = Image.fromarray(pixels[..., :3].numpy()).resize((size[1], height), resample)
        expected = np.array(expected.resize(size[::-1], resample))
        assert np.array_equal(resize_exactly(pixels, *size, resample, as_pillow=True)[..., :3], expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.inference_mode()
def test_smolvlms_tiles_are_the_processors_wherever_they_are_cut(device):
    encoder = encoder_of("smolvlm", device)
    for size in ((123, 101), (101, 123), (64, 64), (300, 7), (9, 500), (827, 1169)):
        picture = Image.blend(Image.effect_noise(size, 90).convert("RGB"), photo(CAT, size), 0.5)
        expected = encoder._processor.image_processor([[picture]], return_tensors="pt")["pixel_values"][0]
        ids = []
        for encoder.resizes_on_device in (False, True):
            item = encoder.preprocess_image(picture, False)
            assert ("pixels" in item.inputs) == encoder.resizes_on_device
            assert torch.equal(encoder.joined([item], "tiles").cpu(), expected), size
            ids.append(item.ids.tolist())
        assert ids[0] == ids[1]


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1)])
@torch.inference_mode()
def test_a_sliver_too(size):
    check(encoder_of("qwen2_5_vl"), photo(CAT, size))


@pytest.mark.parametrize("name", ["qwen2_5_vl", *(pytest.param(n, marks=pytest.mark.extended) for n in OTHERS.split())])
@torch.inference_mode()
def test_a_picture_gets_the_processors_pixels_wherever_it_is_resized(name):
    check(encoder_of(name), photo(CAT, (123, 101)))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "most"), [((1654, 2339), 2**23), ((1654, 2339), 2**21), ((901, 733), 2**20)])
@torch.inference_mode()
def test_a_gpu_gives_the_hosts_pixels_at_real_size(size, most):
    noise = Image.effect_noise(size, 90).convert("RGB")  # its edges overshoot, and are clipped after each direction
    check(encoder_of("qwen2_5_vl", "cuda", LONG, max_pixels=most), Image.blend(noise, photo(CAT, size), 0.2))


def test_a_picture_that_shrinks_much_does_not_wait_at_its_full_size():
    encoder = encoder_of("qwen2_5_vl", max_pixels=2**14)
    encoder.resizes_on_device = True
    assert encoder.preprocess_image(photo(CAT, (800, 600)), False).inputs["pixels"][0, 0].numel() <= 2**14
