# ER-ACE's own online setting: a single pass over unaugmented images, with a narrow network.
extends: c10_erace
data: {mean: [0.5, 0.5, 0.5], std: [2, 2, 2]}
memory: {total: 200}
model: {width: 20}
views:
  weak: {crop: center, flip: 0}
method: {from_first_task: true}
train: {epochs: 1, batch_size: 10, lr: 0.1}
