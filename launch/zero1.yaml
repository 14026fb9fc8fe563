# DeepSpeed ZeRO-1 on four GPUs; `--num_processes` overrides that. The recipe sets precision and compilation.
#   accelerate launch --config_file launch/zero1.yaml -m onward.run c100_podnet_ours
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 4
mixed_precision: "no"
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard # one launcher on each node, as with DDP
