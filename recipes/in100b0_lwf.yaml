extends: [c100b0_lwf, parts/in100_pycil.yaml]
