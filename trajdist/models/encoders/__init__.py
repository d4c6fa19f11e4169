"""Image encoders, and the layer replacements that they use.

A plugin adds an encoder by registering a factory `(image_size, **options) -> nn.Module` with
`trajdist.register_encoder`. The config selects it with `snapshot.backbone` or `temporal.backbone`,
and the `options` of that section are its keyword arguments. `Backbone` wraps the result.

The factory must:

- Build the same architecture from the same arguments. It is called again whenever a stored model
  is opened, and the stored weights then replace the initial ones.
- Initialize weights from PyTorch's global generator, which the trainer seeds.

The module must:

- Map float images [n, 3, image_size, image_size] in [0, 1] to features [n, width]. It applies its
  own input normalization. A grayscale image is repeated in all three channels, and n is never 0.
- Compute each image's features independently of the other images, so that they do not depend on
  the number of ranks or the micro-batch size. `BatchNorm2d` layers are frozen or replaced by
  GroupNorm, and other BatchNorm layers are rejected.
- Read no tensor's value on the host, as `item()` or a branch on a tensor would. A training step
  may be captured in a CUDA graph.
- Support bf16 autocast, if `train.precision` enables it.

Dropout must use PyTorch's global generator, which is seeded for each step, rank and micro-batch. A
run with dropout resumes exactly, but its result depends on the number of ranks.

The module may define `no_weight_decay()`, which returns the names of the parameters to exclude from
weight decay, and `set_grad_checkpointing()`, which `train.activation_checkpointing` calls.
`train.layer_decay` and `frozen_blocks` need timm's `group_matcher()`.
"""
