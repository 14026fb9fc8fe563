extends: [c100_dualprompt, parts/inr.yaml]
train: {epochs: 10}
