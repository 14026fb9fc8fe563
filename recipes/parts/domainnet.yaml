# From ImageNet-100 to CaSSLe's DomainNet: six domains of the same 345 classes, on the official lists.
data:
  root: [data/domainnet/real, data/domainnet/quickdraw, data/domainnet/painting, data/domainnet/sketch,
         data/domainnet/infograph, data/domainnet/clipart]
  classes: null
scenario: {kind: domains}
train: {epochs: 200, batch_size: 256}
