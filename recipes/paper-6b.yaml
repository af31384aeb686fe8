# lightning-ensemble run paper-6b
# Filter paper, Figure 6(b): CIFAR-10, permuted versions
extends: paper-6a
filters:
  start: permuted
