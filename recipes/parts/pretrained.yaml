# PILOT's protocol: ViT-B/16 from ImageNet-21k, on pixels from 0 to 1, although these weights were trained on -1 to 1.
model: {backbone: "timm:vit_base_patch16_224.augreg_in21k", pretrained: true}
data: {root: cifar100, image_size: 224, mean: [0, 0, 0], std: [1, 1, 1]}
scenario: {increment: 10, order: seed1993}
views:
  weak: {crop: resized, min_area: 0.05, flip: 0.5}
  test: {center_fraction: 0.875, interpolation: bicubic}
