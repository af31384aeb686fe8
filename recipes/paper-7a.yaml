# lightning-ensemble run paper-7a
# Filter paper, Figure 7(a): 500 CIFAR-10 images a class
extends: paper-6b
study:
  per_class: 500
