# The initial bias and scale of the sigmoid loss.
#   siglip-train study examples/studies/starts.yaml --out runs/starts
base: scenes.yaml
search: {lr: [3e-4, 1e-3, 3e-3]}
parts:
  - name: Bias start
    compare: {bias: [-10, -ln(n-1), 0, none]}
  - name: Scale start
    compare: {scale: [10, 1, 30]}
