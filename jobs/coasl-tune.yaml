# Searches the loss's gammas and margin on features that are computed once, with one trial on each
# CPU: python -m raymiml tune s3://BUCKET/tags.csv --job jobs/coasl-tune.yaml -o RUN
model: {method: coasl}
search:
  metric: map
  n_trials: 24
  space:
    gamma_pos: [0, 1]
    gamma_neg: [1, 2, 3, 4, 6]
    m: {low: 0.0, high: 0.2}
