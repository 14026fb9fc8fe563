extends: [c100b0_memo, parts/in100_pycil.yaml]
