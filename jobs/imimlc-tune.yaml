# The IMIMLC paper's grid, k from 2 to 6 by d from C to 4C, with one trial on each CPU:
# python -m raymiml tune [DATA] --job jobs/imimlc-tune.yaml -o RUN
data: {train: "demo:bags"}
model: {method: imimlc, recipe: paper}
search: {algorithm: grid}
