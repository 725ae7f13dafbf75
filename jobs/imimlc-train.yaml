# Trains IMIMLC on every CPU of the cluster. It needs no data of yours; to use some, name the file
# on the command line: python -m raymiml train DATA --job jobs/imimlc-train.yaml -o RUN
data: {train: "demo:bags"}
model: {method: imimlc}
