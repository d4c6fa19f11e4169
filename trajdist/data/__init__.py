"""The data pipeline, which maps a step number to this rank's tensors.

Take five patients with 1, 4, 2, 9 and 1 images, `batch_size` 3, `max_visits` 6 and two ranks.

    sampler     epoch 0 is 3 0 1 | 4 2, so step 0 has patients 3, 0 and 1
    windows     patient 3 contributes 6 consecutive visits of their 9
    planner     rank 0 gets patient 3 (6 images), and rank 1 patients 1 and 0 (5 images)
                with `micro_batch` 5, both ranks run 2 micro-batches; rank 1's second is empty
    loader      reads only those images' byte ranges, and stacks them as uint8
    padding     for CUDA graphs, pads the batch to one of the shapes that `buckets` chose
    transforms  on the device, converts to floats at the model's size and augments

The first three are pure functions of the cohort index, which every rank computes independently.
"""
