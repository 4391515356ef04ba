# gpusched sweep --space sweep.yaml
program: train.py
method: bayes
run_cap: 20
metric:
  name: val_loss
  goal: minimize
parameters:
  lr:
    distribution: log_uniform_values
    min: 1e-4
    max: 1e-1
  momentum:
    values: [0, 0.5, 0.9]
  epochs:
    value: 10
early_terminate:
  type: hyperband
  min_iter: 3
