"""Writes `data.max_pixels` into a processor, in the terms of its own way to size images."""

import math
from typing import Any

_GEMMA_4_BUDGETS = (70, 140, 280, 560, 1120)


def limit_pixels(processor: Any, config: Any, max_pixels: int) -> bool:
    """False for a processor that has no setting for it, such as one that gives every image the same size."""
    images = processor.image_processor
    size = dict(images.size or {})
    if hasattr(images, "max_image_size") and hasattr(config, "scale_factor"):
        _limit_square_tiles(processor, config, max_pixels)
    elif hasattr(images, "merge_size") and size.keys() == {"shortest_edge", "longest_edge"}:
        # Qwen and GLM keep an image's shape. Their two "edges" are the least and the greatest area.
        images.size = type(images.size)(shortest_edge=min(size["shortest_edge"], max_pixels), longest_edge=max_pixels)
    elif hasattr(processor, "spatial_merge_size") and size.keys() == {"longest_edge"}:
        # Mistral keeps the shape too, and rounds each side up to whole tokens.
        token_side = processor.patch_size * processor.spatial_merge_size
        images.size = type(images.size)(longest_edge=max(math.isqrt(max_pixels) // token_side, 1) * token_side)
    elif hasattr(images, "max_soft_tokens"):
        tokens = max_pixels // (images.patch_size * images.pooling_kernel_size) ** 2
        budget = max(budget for budget in _GEMMA_4_BUDGETS if budget <= max(tokens, _GEMMA_4_BUDGETS[0]))
        images.max_soft_tokens = processor.image_seq_length = budget
    elif hasattr(images, "max_image_tokens") and hasattr(images, "tile_size"):
        _limit_tokens_or_tiles(images, max_pixels)
    elif hasattr(images, "max_patches") and size.keys() == {"height", "width"}:
        # Llama 4 and InternVL call their tiles patches.
        images.max_patches = max(max_pixels // (size["height"] * size["width"]), 1)
    else:
        return False
    return True


def _limit_square_tiles(processor: Any, config: Any, max_pixels: int) -> None:
    """SmolVLM sees square tiles: as many across as fit the limit, or a single smaller one."""
    images, side = processor.image_processor, math.isqrt(max_pixels)
    token_side = config.vision_config.patch_size * config.scale_factor
    tile = min(config.vision_config.image_size, max(side // token_side, 1) * token_side)
    across = max(side // tile, 1)
    images.size = type(images.size)(longest_edge=across * tile)
    images.max_image_size, images.do_image_splitting = {"longest_edge": tile}, across > 1
    processor.image_seq_len = (tile // token_side) ** 2


def _limit_tokens_or_tiles(images: Any, max_pixels: int) -> None:
    """LFM2-VL keeps the shape of a small image, and cuts a large one into tiles."""
    tiles = max_pixels // images.tile_size**2
    images.do_image_splitting = tiles >= max(images.min_tiles, 2)
    if images.do_image_splitting:
        images.max_tiles = tiles
    tokens = max_pixels // (images.encoder_patch_size * images.downsample_factor) ** 2
    images.max_image_tokens = min(images.max_image_tokens, tokens)
    images.min_image_tokens = min(images.min_image_tokens, tokens)
