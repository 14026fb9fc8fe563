extends: parts/c100_pycil.yaml
method: {name: replay}
train: {epochs: 70, milestones: [0.429, 0.714], first_task_length: 2.857}  # epochs 30 and 50; 200 epochs
