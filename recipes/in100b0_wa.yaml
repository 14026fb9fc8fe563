extends: [c100b0_wa, parts/in100_pycil.yaml]
