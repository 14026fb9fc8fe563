extends: [c100_fecam, parts/inr.yaml]
