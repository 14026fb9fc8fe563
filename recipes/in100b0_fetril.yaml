extends: [c100b0_fetril, parts/in100_pycil.yaml]
