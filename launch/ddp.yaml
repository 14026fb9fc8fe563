# DDP on four GPUs; `--num_processes` overrides that. The recipe sets precision and compilation.
#   accelerate launch --config_file launch/ddp.yaml -m onward.run c100_podnet_ours
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
mixed_precision: "no"
