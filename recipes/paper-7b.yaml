# lightning-ensemble run paper-7b
# Filter paper, Figure 7(b): that base model, and a tenth of all the data for each version
extends: paper-7a
filters:
  partition: true
study:
  filters_on_all: true
