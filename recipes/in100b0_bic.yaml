extends: [c100b0_bic, parts/in100_pycil.yaml]
