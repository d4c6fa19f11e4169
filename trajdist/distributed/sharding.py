"""The levels of sharding that a run can use, and what each one permits."""

from enum import IntEnum


class Sharding(IntEnum):
    """The training state that is split among ranks. The value is DeepSpeed's ZeRO stage."""

    NONE = 0
    OPTIMIZER = 1
    GRADIENTS = 2
    PARAMETERS = 3

    @property
    def strategy_name(self) -> str:
        """The value of `train.strategy` that selects this level."""
        return f"zero{self.value}" if self.uses_deepspeed else "ddp"

    @property
    def uses_deepspeed(self) -> bool:
        """Whether DeepSpeed runs the step, which rules out padding and CUDA graphs."""
        return self is not Sharding.NONE

    @property
    def needs_layer_hooks(self) -> bool:
        """Whether hooks gather each layer's weights, so that every layer must be called eagerly."""
        return self is Sharding.PARAMETERS

    @property
    def sharded_copy_count(self) -> int:
        """The number of weight-sized tensors that are sharded.

        Stage 1 shards Adam's two moments, stage 2 adds two gradient copies, and stage 3 the
        weights.
        """
        return (0, 2, 4, 5)[self.value]
