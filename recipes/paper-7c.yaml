# lightning-ensemble run paper-7c
# Filter paper, Figure 7(c): the same partitions, with no permutation
extends: paper-7b
filters:
  start: base
