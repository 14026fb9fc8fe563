method: {name: ucir}
model: {omit_relu: last}
