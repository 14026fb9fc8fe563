extends: [c100b0_ewc, parts/in100_pycil.yaml]
