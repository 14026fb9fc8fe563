# CaSSLe's fine-tuning script has method.queue_from_epoch=50 and method.frozen_epochs=3.
extends: [in100_swav, parts/domainnet.yaml]
evaluation:
  linear_probe: {lr: 0.15}
