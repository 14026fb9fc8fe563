extends: [c100b0_der, parts/in100_pycil.yaml]
