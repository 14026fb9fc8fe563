# Co2L on CIFAR-10 with 200 exemplars, without and with the framework. Read the last accuracy.
recipes: [c10_co2l, c10_co2l_ours]
seeds: [0, 1, 2]
