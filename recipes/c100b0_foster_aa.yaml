# FOSTER as its authors run it on B0-Inc10. For B50-Inc10, see the sweep pycil_cifar100.
extends: [c100b0_foster, parts/autoaugment.yaml]
method: {boosting_beta: 0.98, boosting_beta_fall: 0.005}
