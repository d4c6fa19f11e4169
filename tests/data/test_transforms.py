import numpy as np
import torch

from trajdist.config.schema import AugmentConfig
from trajdist.data.transforms import augment_images, sample_augmentation_values

ROWS = np.arange(64)
GRADIENT_IMAGES = torch.linspace(0.8, 0.2, 32).expand(64, 1, 32, 32)


def sample_values(seed=0, epoch=0, rows=ROWS):
    return torch.from_numpy(sample_augmentation_values(seed, epoch, rows, series=rows // 4))


def is_flipped(images):
    return images[:, 0, 16, 8] < images[:, 0, 16, 24]


def test_random_values_depend_only_on_seed_epoch_and_row():
    assert torch.equal(sample_values(rows=np.array([9, 2])), sample_values()[[9, 2]])
    assert (sample_values() != sample_values(epoch=1)).all()
    assert (sample_values() != sample_values(seed=1)).all()


def test_flip_is_off_by_default_and_applies_to_a_whole_series():
    assert not is_flipped(augment_images(GRADIENT_IMAGES, sample_values(), AugmentConfig())).any()
    augmented = augment_images(GRADIENT_IMAGES, sample_values(), AugmentConfig(flip=True))
    flips_by_series = is_flipped(augmented).view(16, 4)
    assert set(flips_by_series.sum(dim=1).tolist()) == {0, 4}


def test_each_augmentation_limit_has_an_effect_and_zero_disables_it():
    zero_limits = dict.fromkeys(["zoom", "rotate", "shift", "brightness", "contrast", "gamma"], 0)
    images = torch.rand(64, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        augment_images(images, sample_values(), AugmentConfig(**zero_limits)), images
    )
    for name in zero_limits:
        augmented = augment_images(
            images, sample_values(), AugmentConfig(**zero_limits | {name: 0.5})
        )
        assert (augmented - images).abs().max() > 0.05
        assert 0 <= augmented.min() <= augmented.max() <= 1
