# lightning-ensemble run paper-6c
# Filter paper, Figure 6(c): CIFAR-10, permuted versions and preparation 2
extends: paper-6b
filters:
  preparation: 2
