extends: [c100b0_foster, parts/in100_pycil.yaml]
