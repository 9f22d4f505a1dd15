"""Vision encoders built like Qwen's: native resolution, packed patches and M-RoPE positions."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

from omnistage.stages.encoders.base import EncoderInput, Export
from omnistage.stages.encoders.exports import by_patch, by_window
from omnistage.stages.encoders.fused_attention import fuse_attention
from omnistage.stages.encoders.patch_layout import in_window_order, packed, stretching_of
from omnistage.stages.encoders.qwen_windowed_vit import WindowedViT
from omnistage.stages.encoders.resizing import MAX_PINNED_PIXELS, RADII, pixel_bytes, resize_exactly
from omnistage.stages.encoders.vision import LOW_DETAIL_PIXELS, VisionEncoder
from omnistage.stages.errors import ConfigError, InputError
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.media.video import Clip
from omnistage.stages.request.processor_options import SIZE_KEYS
from omnistage.stages.weights.reader import Weights

_MAX_SHRINKING = 4  # an image with more than so many times its final pixels would be too large to keep waiting


class QwenVision(VisionEncoder):
    """Images go to the device as bytes, and are normalised and cut into patches there. A GPU resizes them too."""

    model_classes: ClassVar[Mapping[str, str]]  # for each model type, the name of its vision model's class
    processor_name: ClassVar[str] = "Qwen2VLImageProcessor"
    frames_counted: ClassVar[int] = 1  # some processors bound the pixels of an image's repeated frames together
    prefixes: ClassVar[tuple[str, ...]] = "visual.", "model.visual.", "thinker.visual."
    size_options = "min_pixels", "max_pixels", "size"
    _model: Any = None  # if it comes from transformers
    _is_fused = False

    def parts(self, checkpoint: Checkpoint) -> tuple[Any, Any, Weights]:
        """The config that has `vision_config` and `text_config`, the vision model's class, and its tensors."""
        config = getattr(checkpoint.config, "thinker_config", checkpoint.config)
        model_class = getattr(checkpoint.modeling, self.model_classes[checkpoint.model_type])
        return config, model_class, checkpoint.weights.under(*self.prefixes)

    def load_model(self, checkpoint: Checkpoint) -> Any:
        """Returns the config that has `vision_config`, `text_config` and `image_token_id`."""
        config, model_class, weights = self.parts(checkpoint)
        self._model = weights.load(model_class, config.vision_config)
        self._model.config._attn_implementation = self.attention
        self._model.patch_embed = _PatchProduct(self._model.patch_embed.proj)
        if hasattr(config.vision_config, "fullatt_block_indexes"):
            self._model = WindowedViT(self._model, weights, self.kernels, self.cuda_graphs)
        elif hasattr(self._model, "num_grid_per_side") and not checkpoint.traced:
            fuse_attention(self._model, self.kernels)
            self._is_fused = True
            self._cached_layout = lru_cache(8)(self._layout)  # a document's pages and a camera's frames share a size
        return config

    def load_processor(self, checkpoint: Checkpoint) -> Any:
        return getattr(transformers, self.processor_name).from_pretrained(checkpoint.folder)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._config = config = self.load_model(checkpoint)
        self._vision = vision = config.vision_config
        self.placeholder = config.image_token_id
        self._merged_patch_size = vision.patch_size * vision.spatial_merge_size
        self._processor = self.load_processor(checkpoint)
        self.resizes_on_device = self.device.type == "cuda" and not checkpoint.traced
        # A medium may take at most half of the context, so that the checkpoint's limit never fills it.
        half_context = config.text_config.max_position_embeddings // 2 * self._merged_patch_size**2
        allowed = (self.max_pixels or 0) * self.frames_counted or self._processor.size["longest_edge"]
        self._max_item_pixels = min(allowed, half_context * self.frames_counted)
        self._bounds = self._settings.model_dump(include={"min_pixels"}, exclude_none=True)
        least = self._bounds.get("min_pixels", 0)
        most = self._max_item_pixels // self.frames_counted
        if least > most:
            raise ConfigError(f"min_pixels is {least}, but an image may have at most {most}")
        deepstack_layers = len(getattr(vision, "deepstack_visual_indexes", ()))
        max_embeds = 2 * self._max_item_pixels // self._merged_patch_size**2
        width = getattr(vision, "out_hidden_size", vision.hidden_size)
        self.allocate(config.text_config, width, max_embeds, deepstack_layers)

    def within(self, bounds: Mapping[str, int]) -> Self:
        allowed = self._max_item_pixels // self.frames_counted
        for key in bounds.keys() - SIZE_KEYS:  # `size` is only cut to what is allowed, since it may be a whole clip's
            if bounds[key] > allowed:
                raise InputError(f"mm_processor_kwargs has {key} {bounds[key]}, but the vision stage allows {allowed}")
        copied = copy.copy(self)
        copied._bounds = ({} if "shortest_edge" in bounds else self._bounds) | dict(bounds)
        copied._max_item_pixels = bounds.get("max_pixels", allowed) * self.frames_counted
        return copied

    def preprocess_image(self, image: Image.Image, low_detail: bool) -> EncoderInput:
        most = min(self._max_item_pixels, self._bounds.get("longest_edge", self._max_item_pixels))
        most = min(most, LOW_DETAIL_PIXELS * self.frames_counted) if low_detail else most
        least, _ = self._pixel_range(self._processor.size, self.frames_counted)
        pixels = pixel_bytes(image, self.device)
        bounds = (min(most, least), most)
        if self.resizes_on_device and self._processor.resample in RADII:
            outline = self._resized(pixels[:0], *bounds)  # an empty tensor with the target size
            if pixels[0].numel() <= min(_MAX_SHRINKING * outline.shape[1:].numel(), 4 * MAX_PINNED_PIXELS):
                return replace(self._prepared(outline), inputs={"pixels": pixels, "outline": outline})
        return self._prepared(self._resized(pixels, *bounds))

    def infer(self, items: Sequence[EncoderInput]) -> Tensor:
        if isinstance(self._model, WindowedViT):
            return self._model(*self._cut(items))[:, None]
        patches, grid = self._cut(items)
        layout = self._cached_layout(*map(tuple, grid.tolist())) if self._is_fused else {}
        return self.forward(**self.forward_inputs(patches, grid), **layout)

    def _layout(self, *sizes: tuple[int, ...]) -> dict[str, Any]:
        """What transformers' model would compute from the grid, in ways that wait for a GPU and cannot be traced."""
        grid = torch.tensor(sizes)
        merge = self._vision.spatial_merge_size
        taps = stretching_of(self._model, grid, merge) if hasattr(self._model, "num_grid_per_side") else {}
        return packed(grid, merge, self.device) | {
            name: upload(own, self.device, own.dtype) for name, own in taps.items()
        }

    def forward_inputs(self, patches: Tensor, grid: Tensor) -> dict[str, Any]:
        """What `forward` takes. `grid` is on the host."""
        return {"patches": patches, "grid_thw": upload(grid, self.device)}

    def forward(self, patches: Tensor, **layout: Any) -> Tensor:
        out = self._model(patches, **layout)
        return torch.stack([out.pooler_output, *getattr(out, "deepstack_features", ())], 1)

    def export(self) -> Export:
        vision = self._vision
        merge = self._vision.spatial_merge_size

        def windowed(item: EncoderInput) -> dict[str, Any]:
            patches, grid = self._cut([item])
            return in_window_order({"patches": patches}, grid, vision, self.device)

        def laid_out(item: EncoderInput) -> dict[str, Any]:
            patches, grid = self._cut([item])
            return self.forward_inputs(patches, grid) | self._layout(*map(tuple, grid.tolist()))

        if isinstance(self._model, WindowedViT):
            return by_window(self, self._model.run_in_window_order, windowed, vision, self._max_item_embeds())
        return by_patch(self, self.forward, laid_out, merge, self._max_item_embeds())

    def _max_item_embeds(self) -> int:
        """A processor may pass the limit: it rounds a thin or small image up to whole merged patches."""
        num_embeds = self._max_item_pixels // self.frames_counted // self._merged_patch_size**2
        return min(self.capacity, num_embeds + 2 * self.longest_aspect)

    def _item_inputs(self, item: EncoderInput) -> dict[str, Any]:
        return self.forward_inputs(*self._cut([item]))

    def _cut(self, items: Sequence[EncoderInput]) -> tuple[Tensor, Tensor]:
        """The patches, as [patches, values of a patch], and on the host their `grid_thw`, as [items, 3]."""
        images = [self._fitted_to(**item.inputs) for item in items]
        grid = [(len(pixels), *(side // self._vision.patch_size for side in pixels.shape[-2:])) for pixels in images]
        return torch.cat([self._patches(pixels) for pixels in images]), torch.tensor(grid)

    def _fitted_to(self, pixels: Tensor, outline: Tensor | None = None) -> Tensor:
        if outline is None or outline.shape[2:] == pixels.shape[2:]:
            return pixels
        whole = upload(pixels[0].permute(1, 2, 0), self.device, torch.uint8)
        resized = resize_exactly(whole, outline.shape[2], outline.shape[3], self._processor.resample)
        return resized.permute(2, 0, 1)[None]

    def _pixel_range(self, size: Any, frames: int = 1) -> tuple[int, int]:
        """The requested `min_pixels` and `max_pixels`, or else its or the processor's `size`, for so many frames."""
        least, most = (self._bounds.get(key, 0) * frames for key in ("min_pixels", "max_pixels"))
        shortest, longest = (self._bounds.get(key) or size[key] for key in SIZE_KEYS)
        return least or shortest, most or longest

    def _resized(self, pixels: Tensor, least: int, most: int) -> Tensor:
        from transformers.image_utils import SizeDict

        size = SizeDict(shortest_edge=least, longest_edge=most)
        return self._processor.resize(
            pixels, size, self._processor.resample, self._merged_patch_size, temporal_factor=self.frames_counted
        )

    def _prepared(self, pixels: Tensor) -> EncoderInput:
        height, width = (side // self._merged_patch_size for side in pixels.shape[-2:])
        positions = np.indices((1, height, width)).reshape(3, -1)
        return EncoderInput({"pixels": pixels}, np.full(height * width, self.placeholder), positions)

    def _patches(self, pixels: Tensor, processor: Any = None) -> Tensor:
        processor = processor or self._processor
        vision = self._vision
        scaling = processor.do_rescale, processor.rescale_factor, processor.do_normalize
        colours = tuple(processor.image_mean), tuple(processor.image_std)
        rgb = upload(pixels, self.device, torch.uint8)[..., :3, :, :]
        normal = processor.rescale_and_normalize(rgb, *scaling, *colours)
        sizes = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        return processor.patchify(normal.to(self.dtype), *sizes)[0].flatten(0, 1)


class QwenVideo(QwenVision):
    """Also takes clips, a few frames to a step. The encoder sees each step alone, as it sees an image."""

    video_processor_name: ClassVar[str] = "Qwen2VLVideoProcessor"
    shrinks_frames = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.video_processor = getattr(transformers, self.video_processor_name).from_pretrained(checkpoint.folder)
        self._video_size = self.video_processor.size
        self.processor_frames = getattr(self.video_processor, "max_frames", None)
        self.step_frames = self._vision.temporal_patch_size

    def _steps(self, clip: Clip, low_detail: bool) -> Iterator[tuple[list[float], EncoderInput]]:
        """Each step's times, and its frames. The last frame fills up the last step."""
        from torchvision.transforms.v2.functional import resize

        length = self._vision.temporal_patch_size
        first = next(clip.frames)
        size = self._frame_size(first, len(clip.times) + -len(clip.times) % length, clip.max_embeds, low_detail)
        resample = int(self.video_processor.resample)
        images = itertools.chain([first], clip.frames)
        frames = (resize(pixel_bytes(image, self.device), size, resample) for image in images)
        timed = zip(clip.times, frames)
        while step := list(itertools.islice(timed, length)):
            times, pixels = zip(*step, *step[-1:] * (length - len(step)))
            yield list(times), self._prepared(torch.stack(pixels, 1))

    def _steps_in_time(self, clip: Clip, low_detail: bool, times: np.ndarray) -> Iterator[EncoderInput]:
        """For families whose first axis is time: `times` has each step's position on it."""
        for time, (_, step) in zip(times, self._steps(clip, low_detail)):
            yield replace(step, positions=step.positions + np.array([[time], [0], [0]]))

    def _frame_size(self, frame: Image.Image, count: int, max_embeds: int, low_detail: bool) -> list[int]:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        length = self._vision.temporal_patch_size
        each = min(
            self._max_item_pixels // self.frames_counted, max_embeds * self._merged_patch_size**2 * length // count
        )
        each = min(each, LOW_DETAIL_PIXELS) if low_detail else each
        # Qwen2-VL's processor bounds each frame, and the later ones all frames together.
        counted = 1 if self.video_processor_name == "Qwen2VLVideoProcessor" else count
        least, most = self._pixel_range(self._video_size, counted)
        most = min(most, each * counted)
        return list(
            smart_resize(counted, frame.height, frame.width, 1, self._merged_patch_size, min(least, most), most)
        )

    def _patches(self, pixels: Tensor, processor: Any = None) -> Tensor:
        return super()._patches(pixels, self.video_processor if pixels.ndim == 5 else None)


class _PatchProduct(nn.Module):
    """The patch convolution covers each patch once, so it is a matrix product, which is far faster."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self._weight = convolution.weight.flatten(1)
        self._bias = convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self._weight, self._bias)
