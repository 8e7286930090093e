# Keep four negatives for each positive, chosen in three ways.
#   siglip-train study examples/studies/negatives.yaml --out runs/negatives
base: scenes.yaml
search: {lr: [3e-4, 1e-3, 3e-3]}
parts:
  - name: Negative selection
    compare: {negatives: [all, uniform-unweighted, hardest, easiest], negative_ratio: 4}
