# A classifier for your own folder, with no training: give data.root. It learns two classes, and then all the others.
extends: c100_ranpac
model: {backbone: "timm:vit_small_patch16_224.augreg_in21k_ft_in1k", pretrained: true}
data: {root: digits, mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
scenario: {base: 2, increment: 100000, order: natural}
views: {test: {center_fraction: 0.875}}
method: {adapter_width: 0}
