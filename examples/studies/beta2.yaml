# The decay rate of Adam's second moment.
#   siglip-train study examples/studies/beta2.yaml --out runs/beta2
base: scenes.yaml
search: {lr: [3e-4, 1e-3, 3e-3]}
parts:
  - name: Beta2
    compare: {beta2: [0.95, 0.999]}
