"""SmolVLM and Idefics3: tiles of 512 pixels through SigLIP, into a plain Llama."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import transformers
from num2words import num2words
from PIL import Image
from torch import Tensor

from omnistage.stages.encoders.base import EncoderInput, Export
from omnistage.stages.encoders.exports import by_tile
from omnistage.stages.encoders.resizing import MAX_PINNED_PIXELS, RADII, pixel_bytes, resize_exactly
from omnistage.stages.encoders.vision import VisionEncoder
from omnistage.stages.families.family import REAL_WEIGHTS, Family, lm_head_of
from omnistage.stages.llm.config import llama_config
from omnistage.stages.llm.model import Layout
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.media.video import Clip
from omnistage.stages.request.recipe import PLAIN_RECIPE, PageRecipe

_MOST_TILES = 37  # six by six, and the whole image
# A tile's 64 embeddings hold only so much text. At its own size, a page or screenshot of 72 or 96 dpi is misread.
_ENLARGEMENT = 2


class SmolVlmVision(VisionEncoder):
    prefixes = "model.vision_model.", "model.connector."
    tiled = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as idefics3
        from transformers.utils.import_utils import is_torchvision_greater_or_equal

        super().__init__(checkpoint)
        config = checkpoint.config
        weights = checkpoint.weights.under("model.")
        self.placeholder = config.image_token_id
        self._embeds_per_tile = (
            config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        ) ** 2
        # For images, SmolVLM2's processor is the same.
        # An older torchvision has no Lanczos filter, and transformers then resizes with Pillow.
        self._as_pillow = not is_torchvision_greater_or_equal("0.27")
        name = "Idefics3ImageProcessor" + "Pil" * self._as_pillow
        image_processor = getattr(transformers, name).from_pretrained(checkpoint.folder)
        self._processor = transformers.Idefics3Processor(image_processor, checkpoint.tokenizer, self._embeds_per_tile)
        splits = image_processor.do_resize and image_processor.do_image_splitting
        self.resizes_on_device = self.device.type == "cuda" and splits and image_processor.resample in RADII
        # What the processor makes of each byte, as [channels * 256]. Tiles wait as bytes, which are cheaper to make.
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).convert("RGB")
        unresized = {"do_resize": False, "do_image_splitting": False, "max_image_size": {"longest_edge": 16}}
        values = image_processor([[ramp]], return_tensors="pt", **unresized)["pixel_values"]
        self._byte_values = values.flatten().to(self.device, self.dtype)
        self._model = weights.under("vision_model.").load(idefics3.Idefics3VisionTransformer, config.vision_config)
        self._model.config._attn_implementation = self.attention
        self._connector = weights.under("connector.").load(idefics3.Idefics3Connector, config)
        if checkpoint.model_type == "smolvlm":
            self.video_processor = transformers.SmolVLMVideoProcessor.from_pretrained(checkpoint.folder)
            self.processor_frames = self.video_processor.num_frames
        self.allocate(config.text_config, config.text_config.hidden_size, _MOST_TILES * self._embeds_per_tile)

    def preprocess_image(self, image: Image.Image, low_detail: bool) -> EncoderInput:
        return self._tiles(image, self._processor.image_processor.size["longest_edge"], low_detail)

    def preprocess_auto_on_cpu(self, image: Image.Image) -> EncoderInput:
        image_processor = self._processor.image_processor
        tile = image_processor.max_image_size["longest_edge"]
        side = min(image_processor.size["longest_edge"], math.ceil(_ENLARGEMENT * max(image.size) / tile) * tile)
        return self._tiles(image, side, low_detail=side == tile)

    def _tiles(self, image: Image.Image, side: int, low_detail: bool) -> EncoderInput:
        image_processor = self._processor.image_processor
        tile = image_processor.max_image_size["longest_edge"]
        if self.max_pixels:  # the processor scales every image to `side`, and then up to whole tiles
            across = max(image.size) / min(image.size)
            fitting = (n for n in range(side // tile, 1, -1) if n * math.ceil(n / across) * tile**2 <= self.max_pixels)
            side = next(fitting, 1) * tile
        is_split = not low_detail and side > tile
        if self.resizes_on_device and is_split and image.width * image.height <= MAX_PINNED_PIXELS:
            return self._for_device(image, side, tile)
        options = {"do_image_splitting": False} if low_detail else {"size": {"longest_edge": side}}
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        tiles = image_processor([[image]], return_tensors="pt", return_row_col_info=True, **as_bytes, **options)
        return EncoderInput({"tiles": tiles["pixel_values"][0].to(torch.uint8)}, self._ids(tiles))

    def _for_device(self, image: Image.Image, side: int, tile: int) -> EncoderInput:
        """The processor's three resizes take a CPU ten times as long as a GPU takes to encode the page."""
        from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

        pixels = pixel_bytes(image, self.device)
        height, width = get_resize_output_image_size(pixels, side)
        whole_tiles = self._in_whole_tiles(height, width, tile)
        ids = self._ids({"rows": [[whole_tiles[0] // tile]], "cols": [[whole_tiles[1] // tile]]})
        sizes = torch.tensor([(height, width), whole_tiles, (tile, tile)])
        return EncoderInput({"pixels": pixels, "sizes": sizes}, ids)

    @staticmethod
    def _in_whole_tiles(height: int, width: int, tile: int) -> tuple[int, int]:
        """As the processor rounds: the longer side first, and then the other in proportion."""
        aspect = width / height
        longer = math.ceil(max(height, width) / tile) * tile
        shorter = math.ceil(int(longer / aspect if width >= height else longer * aspect) / tile) * tile
        return (shorter, longer) if width >= height else (longer, shorter)

    def joined(self, items: Sequence[EncoderInput], name: str, dim: int = 0) -> Tensor:
        return torch.cat([self._normalised(self._item_tiles(**item.inputs)) for item in items])

    def _item_tiles(self, tiles: Tensor | None = None, pixels: Tensor | None = None, sizes: Any = None) -> Tensor:
        """[tiles, channels, side, side] on the device: the image row by row, and then all of it in one tile."""
        if pixels is None:
            assert tiles is not None
            return tiles.to(self.device, non_blocking=True)
        images = [upload(pixels[0].permute(1, 2, 0), self.device, torch.uint8)]
        for height, width in sizes.tolist():
            resample = self._processor.image_processor.resample
            images.append(resize_exactly(images[-1], height, width, resample, self._as_pillow))
        large, overview = (image[:, :, :3] for image in images[2:])
        tile = len(overview)
        cut = large.unfold(0, tile, tile).unfold(1, tile, tile).flatten(0, 1)
        return torch.cat([cut, overview.permute(2, 0, 1)[None]])

    def _normalised(self, tiles: Tensor) -> Tensor:
        if tiles.dtype != torch.uint8:  # a clip's frame
            return tiles
        channels = torch.arange(0, len(self._byte_values), 256, dtype=torch.int32, device=tiles.device)
        return self._byte_values[tiles + channels[:, None, None]]

    def preprocess_clip(self, clip: Clip, low_detail: bool) -> Iterator[EncoderInput]:
        """SmolVLM2 was trained on one tile for each frame, among these words."""
        from transformers.models.smolvlm import processing_smolvlm as processing

        if not self.video_processor:
            yield from super().preprocess_clip(clip, low_detail)
            return
        count = len(clip.times)
        ids = self._ids({"rows": [[0]], "cols": [[0]]})
        duration = timedelta(seconds=int(clip.start + clip.duration))
        intro = processing.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(count), video_duration=duration)
        for number, (time, frame) in enumerate(zip(clip.times, clip.frames), 1):
            tile = self.video_processor([np.array(frame)[None]], return_tensors="pt")["pixel_values"][0]
            caption = processing.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{int(time // 60):02d}:{int(time % 60):02d}")
            yield EncoderInput(
                {"tiles": tile.to(self.dtype)},
                ids,
                caption=intro * (number == 1) + caption,
                postscript=processing.DEFAULT_MEDIA_OUTTRO * (number == count),
            )

    def _ids(self, tiles: Any) -> np.ndarray:
        text = self._processor.replace_image_token(tiles, 0)
        return np.array(self._processor.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    def infer(self, items: Sequence[EncoderInput]) -> Tensor:
        return self.forward(self.joined(items, "tiles"))

    def export(self) -> Export:
        return by_tile(self, self.forward)

    def forward(self, tiles: Tensor) -> Tensor:
        # Every tile is resized to the full square, so none needs a padding mask.
        features = self._model(pixel_values=tiles).last_hidden_state
        return self._connector(features).flatten(0, 1)[:, None]


def layout(checkpoint: Checkpoint) -> Layout:
    config = checkpoint.config
    weights = checkpoint.weights
    lm_head = lm_head_of(weights, config)
    return Layout(llama_config(config.text_config), weights.under("model.text_model."), lm_head)


def page_recipe(checkpoint: Checkpoint) -> PageRecipe:
    """granite-docling and SmolDocling differ from the chat models of this family only in their tokens."""
    if "<doctag>" in checkpoint.tokenizer.get_added_vocab():
        return PageRecipe("Convert this page to docling.", form="doctags")
    return PLAIN_RECIPE


FAMILY = Family(
    name="SmolVLM",
    model_types=("idefics3", "smolvlm"),
    checked_against=f"{REAL_WEIGHTS} (SmolVLM-256M-Instruct, SmolVLM2-256M-Video-Instruct)",
    layout=layout,
    encoders={"image": SmolVlmVision},
    page_recipe=page_recipe,
    opt_in=(),
)
