"""Throughput, and the time spent waiting for data."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trajdist.data.batch import Batch
from trajdist.training.flops import ImageFlops


class ThroughputMeter:
    """A meter of the images, FLOPs and data wait between logged steps.

    Args:
        image_flops: The FLOPs of one image, or None to omit the FLOP metrics.
        peak_flops: The peak FLOP/s of all ranks together, or None to omit `mfu`.
    """

    def __init__(self, image_flops: ImageFlops | None, peak_flops: float | None) -> None:
        self.image_flops = image_flops
        self.peak_flops = peak_flops
        self.wait_seconds = 0.0
        self.reset_counters()

    def measure_data_wait[T](
        self, batches: Iterator[T], is_device_idle: Callable[[], bool]
    ) -> Iterator[T]:
        """Yield `batches`, and add each fetch's duration to `wait_seconds` if the device is idle.

        `is_device_idle` is called once per fetch, after the batch has arrived.
        """
        request_time = time.perf_counter()
        for batch in batches:
            if is_device_idle():
                self.wait_seconds += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def record_batch(self, batch: Batch) -> None:
        """Count the images and FLOPs of one step on all ranks, excluding padding."""
        self.image_count += batch.global_row_count
        self.step_count += 1
        if self.image_flops:
            self.flop_count += self.image_flops.compute_total_flops(batch.global_image_counts)

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the time within this context, such as a validation, from the throughput."""
        pause_time = time.perf_counter()
        yield
        self.start_time += time.perf_counter() - pause_time

    def pop_wait_seconds(self) -> float:
        """Return this rank's `wait_seconds`, and reset it to 0."""
        seconds, self.wait_seconds = self.wait_seconds, 0.0
        return seconds

    def pop_metrics(self, wait_seconds: float) -> dict[str, float]:
        """Return the metrics since the last reset, and reset the counters.

        Args:
            wait_seconds: The longest time that any rank waited for data in that interval.

        Returns:
            "images_per_s", "data_wait_s" (per step) and "data_wait_fraction". With `image_flops`
            also "model_tflops_per_s", and with `peak_flops` too, "mfu".
        """
        elapsed_seconds = time.perf_counter() - self.start_time
        metrics = {
            "images_per_s": self.image_count / elapsed_seconds,
            "data_wait_s": wait_seconds / self.step_count,
            "data_wait_fraction": wait_seconds / elapsed_seconds,
        }
        if self.image_flops:
            metrics["model_tflops_per_s"] = self.flop_count / elapsed_seconds / 1e12
            if self.peak_flops:
                metrics["mfu"] = self.flop_count / elapsed_seconds / self.peak_flops
        self.reset_counters()
        return metrics

    def reset_counters(self) -> None:
        """Restart the timer, and zero the image, step and FLOP counts, but not `wait_seconds`."""
        self.start_time = time.perf_counter()
        self.image_count, self.step_count, self.flop_count = 0, 0, 0.0
