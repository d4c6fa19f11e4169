"""The pretraining model: a ViT encodes the visible patches, and a decoder predicts the rest."""

import math
from typing import override

import torch
from timm.layers import PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from trajdist.errors import TrajdistError
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import Backbone, encode_images
from trajdist.models.encoders.norms import upcast_layer_norms
from trajdist.models.spec import ModelSpec

DECODER_WIDTH = 128
DECODER_DEPTH = 2
DECODER_HEAD_COUNT = 4
PROJECTION_DIM = 128


class PatchDecoder(nn.Module):
    """A small transformer that reconstructs the masked patches from the visible tokens.

    Attributes:
        narrow: The projection from the encoder's width to the decoder's.
        pos_embed: The position embeddings [patches, width].
        blocks: The transformer blocks.
        paint: The output layers, from a token to the pixel values of its patch.
    """

    def __init__(self, encoder_width: int, patch_count: int, patch_dim: int) -> None:
        super().__init__()
        width = min(encoder_width, DECODER_WIDTH)
        head_count = math.gcd(width, DECODER_HEAD_COUNT)
        self.narrow = nn.Linear(encoder_width, width)
        # A masked patch's token is only its position embedding, so no mask token is needed.
        self.pos_embed = nn.Parameter(torch.randn(patch_count, width) / 2)
        self.blocks = nn.Sequential(*(Block(width, head_count) for _ in range(DECODER_DEPTH)))
        self.paint = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, patch_dim))

    def forward(self, visible_tokens: Tensor, patch_order: Tensor) -> Tensor:
        """Return the pixel values [n, masked, patch_dim] of the masked patches.

        Args:
            visible_tokens: [n, visible, encoder_width], the encoded visible patches.
            patch_order: [n, patches], the indices of the visible patches and then the masked ones.
        """
        masked_count = patch_order.shape[1] - visible_tokens.shape[1]
        tokens = functional.pad(self.narrow(visible_tokens), (0, 0, 0, masked_count))
        tokens = self.blocks(tokens + functional.embedding(patch_order, self.pos_embed))
        predicted_patches: Tensor = self.paint(tokens[:, -masked_count:])
        return predicted_patches


class MaskedAutoencoder(Model):
    """A ViT with a reconstruction decoder and a contrastive projection head.

    Attributes:
        snapshot: Holds the ViT as `snapshot.backbone`, which is its key in a `JointModel` too.
        decoder: The decoder that reconstructs masked patches.
        projector: The map from the class token to the space of the contrastive loss.

    Raises:
        TrajdistError: If the snapshot backbone is not a standard ViT with a class token and at
            least two patches.
    """

    branch_names = ("snapshot",)
    supports_grouping = False  # a hook masks each image by its position in the whole batch

    def __init__(self, spec: ModelSpec, download_weights: bool = False) -> None:
        super().__init__(spec)
        backbone = Backbone(spec.snapshot, spec.image_size, download_weights, keep_all_tokens=True)
        vit = backbone.net
        if type(vit) is not VisionTransformer or vit.global_pool != "token":
            raise TrajdistError(
                "pretraining needs a plain ViT with a class token, but "
                f"snapshot.backbone={spec.snapshot.backbone} is not one"
            )
        self.patch_count: int = vit.patch_embed.num_patches
        self.patch_size: tuple[int, int] = vit.patch_embed.patch_size
        if type(vit.patch_embed) is not PatchEmbed or self.patch_count < 2:
            raise TrajdistError(
                "pretraining needs a ViT with timm's PatchEmbed and at least 2 patches, but "
                f"snapshot.backbone={spec.snapshot.backbone} has "
                f"{type(vit.patch_embed).__name__} and {self.patch_count}"
            )
        vit.global_pool = ""
        self.snapshot = nn.ModuleDict({"backbone": backbone})
        patch_dim = 3 * math.prod(self.patch_size)
        self.decoder = PatchDecoder(backbone.width, self.patch_count, patch_dim)
        upcast_layer_norms(self.decoder)
        self.projector = nn.Sequential(
            nn.Linear(backbone.width, backbone.width),
            nn.LayerNorm(backbone.width),
            nn.GELU(),
            nn.Linear(backbone.width, PROJECTION_DIM),
        )

    @override
    def get_no_decay_parameters(self) -> set[nn.Parameter]:
        return super().get_no_decay_parameters() | {self.decoder.pos_embed}

    def encode_unmasked_images(self, images: Tensor) -> Tensor:
        """Return the class token [n, width] of each image, with no patch masked."""
        return encode_images(self.snapshot["backbone"], images)[:, 0]

    def forward(
        self, images: Tensor, patch_order: Tensor, visible_count: int
    ) -> tuple[Tensor, Tensor]:
        """Encode the visible patches of each image, and reconstruct the masked ones.

        Args:
            images: [n, 1 or 3, size, size], in [0, 1].
            patch_order: [n, patches], a permutation of each image's patch indices.
            visible_count: The number of leading patches in `patch_order` that the ViT receives.

        Returns:
            The class tokens [n, width], and the predicted patches [n, masked, patch_dim].
        """
        backbone = self.snapshot["backbone"]
        assert isinstance(backbone, Backbone)
        image_count = len(images)
        if image_count == 0:
            # A placeholder image gives every parameter the gradient that DDP and ZeRO expect.
            images = images.new_zeros(1, *images.shape[1:])
            patch_order = patch_order.new_zeros(1, self.patch_count)
        prefix_count = backbone.net.num_prefix_tokens

        def drop_masked_tokens(_layer: nn.Module, _inputs: object, tokens: Tensor) -> Tensor:
            prefix_tokens = tokens[:, :prefix_count]
            visible_tokens = gather_tokens(tokens[:, prefix_count:], patch_order[:, :visible_count])
            return torch.cat([prefix_tokens, visible_tokens], dim=1)

        with backbone.net.patch_drop.register_forward_hook(drop_masked_tokens):
            tokens = backbone(images)
        class_tokens = tokens[:image_count, 0]
        predicted_patches = self.decoder(tokens[:, prefix_count:], patch_order)
        return class_tokens, predicted_patches[:image_count].float()

    def to_patches(self, images: Tensor) -> Tensor:
        """Split images [n, 1 or 3, size, size] into RGB patches [n, patches, patch_dim]."""
        height, width = self.patch_size
        patches = images.expand(-1, 3, -1, -1).unfold(2, height, height).unfold(3, width, width)
        return patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)

    def to_images(self, patches: Tensor) -> Tensor:
        """Assemble patches [n, patches, patch_dim] into images [n, 3, size, size]."""
        size = self.spec.image_size
        return functional.fold(patches.mT, (size, size), self.patch_size, stride=self.patch_size)


def gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Select from `tokens` [n, tokens, width] by `indices` [n, k], giving [n, k, width]."""
    return tokens.gather(1, indices[:, :, None].expand(-1, -1, tokens.shape[2]))
