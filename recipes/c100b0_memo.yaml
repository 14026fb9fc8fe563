extends: c100b0_der
method: {name: memo}
