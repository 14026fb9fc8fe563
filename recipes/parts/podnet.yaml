method: {name: podnet}
model: {omit_relu: stages, zero_init_residual: true}
