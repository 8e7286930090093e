# What a repeated image or caption counts as. The scenes share many captions.
#   siglip-train study examples/studies/duplicates.yaml --out runs/duplicates
base: scenes.yaml
search: {lr: [3e-4, 1e-3, 3e-3]}
parts:
  - name: Duplicate policy
    compare: {duplicates: [positive, ignore, negative]}
