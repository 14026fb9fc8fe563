# The papers' figures. Each key is what follows `onward run`.

# How a run's data is recognised, by the first part of a recipe's name. `train` is the fewest and the most images.
data:
  c10: [&cifar10 {classes: 10, among_them: [airplane, automobile, frog, truck], train: [50000, 50000], test: 10000}]
  c100: [&cifar100 {classes: 100, among_them: [apple, aquarium_fish, worm], train: [50000, 50000], test: 10000}]
  c100x20: [*cifar100]
  c100b0: [*cifar100]
  inr: [{classes: 200, among_them: [], train: [24000, 24000], test: 6000}]
  pair: [*cifar10, *cifar100]
  in100: [{classes: 100, among_them: [], train: [120000, 130000], test: 5000}]  # the key data.classes names them

tables:
  - source: Murata et al. (2022), supplement, Table 5
    metric: aia
    figures:
      c100_il: 52.92 ± 0.15
      c100_il scenario.increment=5: 43.14 ± 0.31
      c100_il model.gates=se: 51.74 ± 0.17
      c100_il model.gates=se scenario.increment=5: 42.78 ± 0.13
      c100_il method.view=strong: 51.02 ± 0.07
      c100_il method.view=strong scenario.increment=5: 42.42 ± 0.31
      c100_il model.gates=se method.view=strong: 53.27 ± 0.40
      c100_il model.gates=se method.view=strong scenario.increment=5: 44.21 ± 0.21
      c100_il_ours: 56.49 ± 0.20
      c100_il_ours scenario.increment=5: 48.13 ± 0.51
      c100_ucir: 69.29 ± 0.15
      c100_ucir scenario.increment=5: 63.16 ± 0.12
      c100_ucir model.gates=se: 69.15 ± 0.17
      c100_ucir model.gates=se scenario.increment=5: 62.26 ± 0.14
      c100_ucir method.view=strong: 66.31 ± 0.32
      c100_ucir method.view=strong scenario.increment=5: 63.01 ± 0.24
      c100_ucir model.gates=se method.view=strong: 66.78 ± 0.33
      c100_ucir model.gates=se method.view=strong scenario.increment=5: 64.01 ± 0.18
      c100_ucir_ours: 71.03 ± 0.28
      c100_ucir_ours scenario.increment=5: 66.24 ± 0.42
      c100_podnet: 68.99 ± 0.36
      c100_podnet scenario.increment=5: 66.64 ± 0.15
      c100_podnet model.gates=se: 69.43 ± 0.18
      c100_podnet model.gates=se scenario.increment=5: 66.70 ± 0.21
      c100_podnet method.view=strong: 64.14 ± 0.34
      c100_podnet method.view=strong scenario.increment=5: 62.20 ± 0.39
      c100_podnet model.gates=se method.view=strong: 64.62 ± 0.08
      c100_podnet model.gates=se method.view=strong scenario.increment=5: 62.72 ± 0.09
      c100_podnet_ours: 70.61 ± 0.12
      c100_podnet_ours scenario.increment=5: 69.02 ± 0.05
      c100_bsce: 71.64 ± 0.16
      c100_bsce scenario.increment=5: 64.87 ± 0.39
      c100_bsce model.gates=se: 71.36 ± 0.12
      c100_bsce model.gates=se scenario.increment=5: 65.01 ± 0.25
      c100_bsce method.view=strong: 70.64 ± 0.30
      c100_bsce method.view=strong scenario.increment=5: 65.54 ± 0.15
      c100_bsce model.gates=se method.view=strong: 71.64 ± 0.21
      c100_bsce model.gates=se method.view=strong scenario.increment=5: 66.48 ± 0.15
      c100_bsce_ours: 74.09 ± 0.24
      c100_bsce_ours scenario.increment=5: 70.30 ± 0.38

  - source: Murata et al. (2022), supplement, Table 6
    metric: aa_old
    figures:
      c100_il: 38.09 ± 0.34
      c100_il scenario.increment=5: 32.26 ± 0.40
      c100_il model.gates=se: 36.04 ± 0.28
      c100_il model.gates=se scenario.increment=5: 31.72 ± 0.09
      c100_ucir: 66.82 ± 0.23
      c100_ucir scenario.increment=5: 60.26 ± 0.09
      c100_ucir model.gates=se: 66.75 ± 0.33
      c100_ucir model.gates=se scenario.increment=5: 58.88 ± 0.31
      c100_podnet: 68.38 ± 0.50
      c100_podnet scenario.increment=5: 66.84 ± 0.15
      c100_podnet model.gates=se: 69.06 ± 0.37
      c100_podnet model.gates=se scenario.increment=5: 66.82 ± 0.32
      c100_bsce: 68.95 ± 0.49
      c100_bsce scenario.increment=5: 62.29 ± 0.76
      c100_bsce model.gates=se: 67.83 ± 0.26
      c100_bsce model.gates=se scenario.increment=5: 61.81 ± 0.42

  - source: PODNet on ImageNet-100
    second_hand: true
    metric: aia
    figures:
      in100_podnet: 75.54
      in100_podnet scenario.increment=5: 74.33

  - source: Co2L on CIFAR-10 with 200 exemplars
    second_hand: true
    metric: last
    figures:
      c10_co2l: 65.57

  # A null method.projector.reset is true for SL+MLP and false for the others, so those figures stand twice.
  - source: Marczak et al. (2024), supplement, Table 2
    metric: best_knn_last
    figures:
      c10_slmlp: 65.9 ± 0.7
      c10_slmlp method.projector.reset=true: 65.9 ± 0.7
      c10_slmlp method.projector.reset=false: 65.0 ± 1.5
      c100_slmlp: 61.9 ± 0.5
      c100_slmlp method.projector.reset=true: 61.9 ± 0.5
      c100_slmlp method.projector.reset=false: 60.1 ± 0.2
      c10_barlow: 76.2 ± 1.2
      c10_barlow method.projector.reset=false: 76.2 ± 1.2
      c10_barlow method.projector.reset=true: 76.1 ± 0.5
      c100_barlow: 54.1 ± 0.3
      c100_barlow method.projector.reset=false: 54.1 ± 0.3
      c100_barlow method.projector.reset=true: 54.9 ± 0.3
      c10_simclr: 72.4 ± 1.3
      c10_simclr method.projector.reset=false: 72.4 ± 1.3
      c10_simclr method.projector.reset=true: 72.0 ± 1.6
      c100_simclr: 48.9 ± 0.4
      c100_simclr method.projector.reset=false: 48.9 ± 0.4
      c100_simclr method.projector.reset=true: 47.4 ± 0.2

  - source: Marczak et al. (2024)
    second_hand: true
    metric: best_knn_last
    figures:
      c100_sl: 46.7
      c100x20_slmlp: 47.1
      in100_slmlp: 62.4
      c10_trex: 69.3
      c100_trex: 59.2
      c100x20_trex: 50.8
      in100_trex: 59.2
      c10_supcon: 60.4
      c100_supcon: 49.4
      c100x20_supcon: 30.0
      in100_supcon: 57.6
      c100x20_barlow: 40.0
      in100_barlow: 57.0
      c100x20_simclr: 33.4
      in100_simclr: 54.7
      c100_slmlp method.strategy=pfr: 63.6
      in100_slmlp method.strategy=pfr: 65.2
      c100_barlow method.strategy=cassle: 58.6
      in100_barlow method.strategy=cassle: 64.9

  - source: Marczak et al. (2024), whose SL probably had their scripts' learning rate of 0.015
    second_hand: true
    metric: best_knn_last
    figures:
      c10_sl train.lr=0.015: 59.8
      c100_sl train.lr=0.015: 45.3
      c100x20_sl train.lr=0.015: 23.1
      in100_sl train.lr=0.015: 40.4

  - source: Marczak et al. (2024), supplement, B.2, with class means of augmented images
    metric: nmc_old_means
    figures:
      pair_sl: 55.3
      pair_barlow: 48.0
      pair_slmlp: 36.7

  - source: PyCIL and its authors' survey, read off a plot to within about 1
    metric: aia
    figures:
      c100b0_replay: "59.2"
      c100b0_replay scenario.base=50: "52.4"
      c100b0_ewc: "29.8"
      c100b0_ewc scenario.base=50: "25.7"
      c100b0_lwf: "43.5"
      c100b0_lwf scenario.base=50: "41.1"
      c100b0_bic: "65.1"
      c100b0_bic scenario.base=50: "61.1"
      c100b0_wa: "67.1"
      c100b0_wa scenario.base=50: "64.2"
      c100b0_der: "69.8"
      c100b0_der scenario.base=50: "68.2"

  - source: PyCIL and its authors' survey, read off a plot to within about 1
    metric: last
    figures:
      c100b0_replay: "41.0"
      c100b0_replay scenario.base=50: "41.3"
      c100b0_ewc: "12.4"
      c100b0_ewc scenario.base=50: "11.5"
      c100b0_lwf: "23.2"
      c100b0_lwf scenario.base=50: "25.0"
      c100b0_bic: "50.8"
      c100b0_bic scenario.base=50: "49.2"
      c100b0_wa: "52.3"
      c100b0_wa scenario.base=50: "55.8"
      c100b0_der: "58.6"
      c100b0_der scenario.base=50: "61.9"

  - source: FOSTER's README
    metric: aia
    figures:
      c100b0_foster_aa: "72.90"
      c100b0_foster_aa scenario.base=50 memory.per_class=20 method.boosting_beta=0.94 method.boosting_beta_fall=0: "70.10"

  - source: PyCIL
    metric: aia
    figures:
      c100b0_fetril scenario.base=50: "65.78"
      c100b0_fetril scenario.base=50 method.classifier=svm: "65.38"

  - source: Buzzega et al. (2020)
    second_hand: true
    metric: last
    figures:
      c10_er memory.total=200: "44.79"
      c10_derpp memory.total=200 method.alpha=0.1: "64.88"
      c10_er: "57.74"
      c10_derpp: "72.70"

  - source: Buzzega et al. (2020)
    second_hand: true
    metric: task_il
    figures:
      c10_er memory.total=200: "91.19"
      c10_derpp memory.total=200 method.alpha=0.1: "91.92"
      c10_er: "93.61"
      c10_derpp: "93.88"

  - source: Mammoth's reproduction targets
    metric: last
    figures:
      c10_agem: "19.94"
      c10_erace_online: "42.6"
      c100_derpp: "38.25"

  - source: Zhou et al. (CVPR 2024), EASE's table
    metric: aia
    figures:
      c100_simplecil scenario.increment=5: "87.57"
      c100_aper scenario.increment=5: "90.65"
      c100_ease scenario.increment=5: "91.51"
      c100_l2p scenario.increment=5 method.vote=true: "85.94"
      c100_dualprompt scenario.increment=5 method.vote=true: "87.87"
      inr_simplecil scenario.increment=5: "62.58"
      inr_aper scenario.increment=5: "72.35"
      inr_ease scenario.increment=5: "78.31"
      inr_l2p scenario.increment=5 method.vote=true: "66.53"
      inr_dualprompt scenario.increment=5 method.vote=true: "63.31"
      c100_coda scenario.increment=5 method.components=5: "89.11"

  - source: Zhou et al. (CVPR 2024), EASE's table
    metric: last
    figures:
      c100_simplecil scenario.increment=5: "81.26"
      c100_aper scenario.increment=5: "85.15"
      c100_ease scenario.increment=5: "85.80"
      c100_l2p scenario.increment=5 method.vote=true: "79.93"
      c100_dualprompt scenario.increment=5 method.vote=true: "81.15"
      inr_simplecil scenario.increment=5: "54.55"
      inr_aper scenario.increment=5: "64.33"
      inr_ease scenario.increment=5: "70.58"
      inr_l2p scenario.increment=5 method.vote=true: "59.22"
      inr_dualprompt scenario.increment=5 method.vote=true: "55.22"
      c100_coda scenario.increment=5 method.components=5: "81.96"

  - source: The authors' repositories
    metric: last
    figures:
      c100_ranpac: "92.2"
      c100_ranpac method.adapter_width=0: "89.0"
      c100_fecam: "85.7"
      c100_slca: "91.53"
      c100_inflora: "86.33"
      inr_inflora: "75.34"

  - source: The authors' repositories
    metric: aia
    figures:
      c100_inflora: "91.19"
      inr_inflora: "80.60"

  - source: The methods' papers
    second_hand: true
    metric: last
    figures:
      c100_l2p method.vote=true: "83.83"
      c100_dualprompt method.vote=true: "86.51"
      c100_coda: "86.25"
