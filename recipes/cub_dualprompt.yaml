extends: [c100_dualprompt, parts/cub.yaml]
