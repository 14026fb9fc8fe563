extends: [c100b0_replay, parts/in100_pycil.yaml]
