"""Inference of a model's head, logits and labels from its own step, which gives a `TracedAdapter`.

A `Tracer` follows the data flow of one batch, from which `heads` and `targets` select the head and the labels. A `Tape`
then records the operations after the head as a graph of `Node`s, which can be replayed on other values: to read the
logits (`capture`), to replace them (`logit_override`), to save them as a formula (`logit_transform`), or to
differentiate the loss (`step_trace`).
"""
